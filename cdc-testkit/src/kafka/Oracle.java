import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.connect.json.JsonConverter;

/** Prints what Java's own code makes of each line of a file. */
public final class Oracle {
  private Oracle() {}

  public static void main(String[] arguments) throws Exception {
    try (JsonConverter converter = new JsonConverter()) {
      converter.configure(Map.of("schemas.enable", "true", "replace.null.with.default", "false"), false);
      for (String line : Files.readAllLines(Path.of(arguments[1]))) {
        byte[] bytes = line.getBytes(StandardCharsets.UTF_8);
        Object answer = switch (arguments[0]) {
          case "murmur2" -> Utils.toPositive(Utils.murmur2(bytes));
          case "hashCode" -> line.hashCode();
          case "double" -> Double.parseDouble(line);
          default -> converter.toConnectData("topic", bytes).value();
        };
        System.out.println(answer.toString().replace('\n', ' '));
      }
    }
  }
}
