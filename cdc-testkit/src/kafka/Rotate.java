import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.*;

/** Sets the password of the account `rotating`. rdkafka has no such call. */
public final class Rotate {
  private Rotate() {}

  public static void main(String[] arguments) throws Exception {
    var hashing = new ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096);
    try (Admin admin = Admin.create(Map.of("bootstrap.servers", arguments[0]))) {
      var change = new UserScramCredentialUpsertion("rotating", hashing, arguments[1]);
      admin.alterUserScramCredentials(List.of(change)).all().get();
    }
  }
}
