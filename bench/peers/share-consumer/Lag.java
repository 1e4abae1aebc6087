import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ListShareGroupOffsetsSpec;

/** {@code Lag BROKERS GROUP}: prints how many messages each partition has yet to see accepted. */
final class Lag {
    private Lag() {}

    public static void main(String[] arguments) throws ExecutionException, InterruptedException {
        String group = arguments[1];
        try (var admin = Admin.create(Map.of("bootstrap.servers", arguments[0]))) {
            var reply = admin.listShareGroupOffsets(Map.of(group, new ListShareGroupOffsetsSpec()));
            for (var partition : reply.partitionsToOffsetInfo(group).get().values()) {
                System.out.println(partition.lag().orElseThrow());
            }
        }
    }
}
