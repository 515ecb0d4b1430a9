import despina.DespinaException;
import despina.Request;
import despina.Response;
import despina.Server;
import despina.Tensor;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;

/** Calls a model, and reads a stream, with the server inside this program. Run it in the root of a clone. */
public class Main {
  public static void main(String[] arguments) {
    try (Server server =
             Server.start(Path.of("examples/quickstart"), "--model-repository=examples/token_stream/models")) {
      Request request = Request.to("normalize").input("VECTOR", Tensor.of(new float[] {3, 4}, 1, 2));
      System.out.println(Arrays.toString(server.infer(request).output("UNIT_VECTOR").toFloats()));

      server.inferAsync(request).thenAccept(response -> System.out.println(response.outputs())).join();

      Tensor prompt = Tensor.ofStrings(List.of("one word at a time"));
      try (Stream<Response> words = server.stream(Request.to("words").input("text_input", prompt))) {
        words.forEach(response -> System.out.println(response.output("text_output").toStrings().get(0)));
      }

      try {
        server.infer(Request.to("normalize").input("VECTOR", Tensor.of(new int[] {3, 4}, 1, 2)));
      } catch (DespinaException error) {
        System.out.println(error.code() + ": " + error.getMessage());
      }
    }
  }
}
