package despina;

import java.util.ArrayDeque;
import java.util.Queue;
import java.util.Spliterators;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;

/** A stream's responses, between the library's thread and their reader. */
final class Inbox extends Spliterators.AbstractSpliterator<Response> implements Call.Listener {
  private static final int MOST_UNREAD = 4096; // then the library keeps them, and in the end slows the model
  private static final long LOOK_EVERY_MILLISECONDS = 100;

  private final BooleanSupplier isServerClosing;
  private final Queue<Object> arrived = new ArrayDeque<>(); // responses and errors
  private boolean hasEnded;
  private boolean isClosed;

  Inbox(BooleanSupplier isServerClosing) {
    super(Long.MAX_VALUE, ORDERED | NONNULL);
    this.isServerClosing = isServerClosing;
  }

  @Override
  public synchronized void accept(Response response, DespinaException error, boolean isLast) {
    try {
      while (arrived.size() >= MOST_UNREAD && !isServerClosing.getAsBoolean()) {
        wait(LOOK_EVERY_MILLISECONDS);
      }
    } catch (InterruptedException ignored) {
      // The response is kept all the same.
    }
    if (!isClosed && (response != null || error != null)) {
      arrived.add(response != null ? response : error);
    }
    hasEnded = isLast;
    notifyAll();
  }

  @Override
  public boolean tryAdvance(Consumer<? super Response> action) {
    Object next = take();
    if (next instanceof DespinaException error) {
      throw new DespinaException(error);
    }
    if (next != null) {
      action.accept((Response) next);
    }
    return next != null;
  }

  synchronized void close() {
    isClosed = true;
    arrived.clear();
    notifyAll();
  }

  private synchronized Object take() {
    try {
      while (arrived.isEmpty() && !hasEnded && !isClosed) {
        wait();
      }
    } catch (InterruptedException interruption) {
      throw Server.interrupted();
    }
    notifyAll();
    return arrived.poll();
  }
}
