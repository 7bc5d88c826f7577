import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.BufferedOutputStream;
import java.io.FileOutputStream;
import java.io.FileReader;
import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;

/**
 * Usage: Peer PROPERTIES OUTPUT TOPIC COUNT. Writes each message's value as a line, until COUNT of
 * them are from TOPIC, and then prints the seconds from the first of those to the last.
 */
public final class Peer implements DebeziumEngine.ChangeConsumer<ChangeEvent<String, String>> {
    private final OutputStream output;
    private final String topic;
    private final CountDownLatch remaining;
    private volatile long firstNanos;
    private volatile long lastNanos;

    private Peer(OutputStream output, String topic, int count) {
        this.output = output;
        this.topic = topic;
        this.remaining = new CountDownLatch(count);
    }

    @Override
    public void handleBatch(
            List<ChangeEvent<String, String>> events,
            DebeziumEngine.RecordCommitter<ChangeEvent<String, String>> committer)
            throws InterruptedException {
        if (events.isEmpty()) {
            return;
        }
        long counted = events.stream().filter(event -> topic.equals(event.destination())).count();
        if (counted > 0 && firstNanos == 0) {
            firstNanos = System.nanoTime();
        }
        try {
            for (var event : events) {
                output.write(event.value().getBytes(StandardCharsets.UTF_8));
                output.write('\n');
            }
            output.flush();
        } catch (IOException cause) {
            throw new UncheckedIOException(cause);
        }
        committer.markProcessed(events.get(events.size() - 1));
        committer.markBatchFinished();
        lastNanos = System.nanoTime();
        for (long index = 0; index < counted; index++) {
            remaining.countDown();
        }
    }

    public static void main(String[] arguments) throws Exception {
        var properties = new Properties();
        try (var reader = new FileReader(arguments[0], StandardCharsets.UTF_8)) {
            properties.load(reader);
        }
        var output = new BufferedOutputStream(new FileOutputStream(arguments[1]), 1 << 20);
        var peer = new Peer(output, arguments[2], Integer.parseInt(arguments[3]));
        DebeziumEngine.CompletionCallback onEnd = (succeeded, message, cause) -> {
            if (!succeeded) {
                System.err.println(message);
                Runtime.getRuntime().halt(1);
            }
        };
        var engine = DebeziumEngine.create(Json.class).using(properties).using(onEnd).notifying(peer).build();
        new Thread(engine).start();
        peer.remaining.await();
        System.err.println("seconds " + (peer.lastNanos - peer.firstNanos) / 1e9);
        engine.close();
        System.exit(0);
    }
}
