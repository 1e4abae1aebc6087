import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelConsumerOptions.ProcessingOrder;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * {@code Consume BROKERS GROUP TOPIC OFFSETS UNORDERED|KEY}: handles each message with Parallel
 * Consumer, from the group's committed offsets on.
 */
final class Consume {
    private Consume() {}

    public static void main(String[] arguments) throws InterruptedException {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", arguments[0],
            "group.id", arguments[1],
            "enable.auto.commit", false,
            "max.poll.records", 5_000,
            // The system sizes the socket's buffer, as it does for librdkafka.
            "receive.buffer.bytes", -1);
        var tally = new Tally(arguments[3]);
        // Keys are strings, since it tells them apart with `equals`.
        var consumer =
            new KafkaConsumer<>(settings, new StringDeserializer(), new ByteArrayDeserializer());
        var options = ParallelConsumerOptions.<String, byte[]>builder()
            .consumer(consumer)
            .ordering(ProcessingOrder.valueOf(arguments[4]))
            .maxConcurrency(16)
            .messageBufferSize(20_000)
            .build();
        // Closing makes the final commit.
        try (var processor = ParallelStreamProcessor.createEosStreamProcessor(options)) {
            processor.subscribe(List.of(arguments[2]));
            processor.poll(context -> {
                var message = context.getSingleConsumerRecord();
                tally.handle(message.partition(), message.offset());
            });
            tally.awaitComplete();
        }
        tally.print();
    }
}
