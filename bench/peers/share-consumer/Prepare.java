import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.common.config.ConfigResource;

/**
 * {@code Prepare BROKERS GROUP}: tunes a share group. A broker refuses these settings unless its
 * limits are as wide as those in deploy/local/kafka.
 */
final class Prepare {
    private Prepare() {}

    public static void main(String[] arguments) throws ExecutionException, InterruptedException {
        var settings = List.of(
            set("share.auto.offset.reset", "earliest"),
            set("share.partition.max.record.locks", "10000"),
            // A new member gets its partitions with a later heartbeat, by default after 5 s.
            set("share.heartbeat.interval.ms", "200"),
            set("share.assignment.interval.ms", "0"));
        var group = new ConfigResource(ConfigResource.Type.GROUP, arguments[1]);
        try (var admin = Admin.create(Map.of("bootstrap.servers", arguments[0]))) {
            admin.incrementalAlterConfigs(Map.of(group, settings)).all().get();
        }
    }

    private static AlterConfigOp set(String key, String value) {
        return new AlterConfigOp(new ConfigEntry(key, value), AlterConfigOp.OpType.SET);
    }
}
