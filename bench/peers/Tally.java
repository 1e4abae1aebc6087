import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicLong;

/** The handler of the Java peers. It ticks off offsets, so that a repeat cannot hide a loss. */
final class Tally {
    private final long[] starts;
    private final AtomicIntegerArray[] seen;
    private final long expected;
    private final AtomicLong handled = new AtomicLong();
    private final CountDownLatch complete = new CountDownLatch(1);
    private volatile long firstNanos;
    private volatile long lastNanos;

    /** Takes the offsets to expect in each partition, such as {@code 0..500,20..480}. */
    Tally(String offsets) {
        String[] ranges = offsets.split(",");
        starts = new long[ranges.length];
        seen = new AtomicIntegerArray[ranges.length];
        long total = 0;
        for (int partition = 0; partition < ranges.length; partition++) {
            String[] bounds = ranges[partition].split("\\.\\.");
            starts[partition] = Long.parseLong(bounds[0]);
            int length = Math.toIntExact(Long.parseLong(bounds[1]) - starts[partition]);
            seen[partition] = new AtomicIntegerArray(length);
            total += length;
        }
        expected = total;
    }

    void handle(int partition, long offset) {
        if (seen[partition].getAndSet((int) (offset - starts[partition]), 1) == 1) {
            return;
        }
        long count = handled.incrementAndGet();
        if (count == 1) {
            firstNanos = System.nanoTime();
        }
        if (count == expected) {
            lastNanos = System.nanoTime();
            complete.countDown();
        }
    }

    boolean isComplete() {
        return complete.getCount() == 0;
    }

    void awaitComplete() throws InterruptedException {
        complete.await();
    }

    /** Prints how many were handled, and how many a second from the first to the last. */
    void print() {
        double perSecond = handled.get() * 1e9 / (lastNanos - firstNanos);
        System.out.println("{\"handled\":" + handled + ",\"per_second\":" + perSecond + "}");
    }
}
