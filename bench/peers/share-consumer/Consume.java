import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** {@code Consume BROKERS GROUP TOPIC OFFSETS}: accepts each message with a share consumer. */
final class Consume {
    private Consume() {}

    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", arguments[0],
            "group.id", arguments[1],
            "share.acknowledgement.mode", "explicit",
            "max.poll.records", 5_000,
            // The system sizes the socket's buffer, as it does for librdkafka.
            "receive.buffer.bytes", -1);
        var tally = new Tally(arguments[3]);
        var bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaShareConsumer<>(settings, bytes, bytes)) {
            consumer.subscribe(List.of(arguments[2]));
            while (!tally.isComplete()) {
                // Each poll also sends the acknowledgements of the one before.
                for (var message : consumer.poll(Duration.ofSeconds(1))) {
                    tally.handle(message.partition(), message.offset());
                    consumer.acknowledge(message, AcknowledgeType.ACCEPT);
                }
            }
            for (var failure : consumer.commitSync().values()) {
                if (failure.isPresent()) {
                    throw failure.get();
                }
            }
        }
        tally.print();
    }
}
