package despina;

import java.util.Map;
import java.util.NoSuchElementException;

/** A model's answer. Its tensors are ordinary direct buffers, which outlast the server. */
public record
    Response(String model, long version, String id, Map<String, Tensor> outputs, Map<String, Object> parameters) {
  public Tensor output(String name) {
    Tensor tensor = outputs.get(name);
    if (tensor == null) {
      throw new NoSuchElementException("the response has no output '" + name + "'; it has " + outputs.keySet());
    }
    return tensor;
  }
}
