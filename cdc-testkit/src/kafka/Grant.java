import java.util.Map;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.acl.*;
import org.apache.kafka.common.resource.*;

/** Lets the account `reader` read the topics and groups with a prefix. rdkafka has no such call. */
public final class Grant {
  private Grant() {}

  public static void main(String[] arguments) throws Exception {
    var right = new AccessControlEntry("User:reader", "*", AclOperation.READ, AclPermissionType.ALLOW);
    var bindings = Stream.of(ResourceType.TOPIC, ResourceType.GROUP)
        .map(type -> new AclBinding(new ResourcePattern(type, arguments[1], PatternType.PREFIXED), right))
        .toList();
    try (Admin admin = Admin.create(Map.of("bootstrap.servers", arguments[0]))) {
      admin.createAcls(bindings).all().get();
      // The broker learns of them after the controller has answered.
      while (!admin.describeAcls(AclBindingFilter.ANY).values().get().containsAll(bindings)) {
        Thread.sleep(10);
      }
    }
  }
}
