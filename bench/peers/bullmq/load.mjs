// load.mjs PORT COUNT BYTES: puts jobs with the ids 1 to COUNT into the Redis on that port.
import { Queue } from "bullmq";

const BATCH = 1000;
const [port, count, bytes] = process.argv.slice(2).map(Number);
const job = { name: "noop", data: "x".repeat(bytes), opts: { removeOnComplete: true } };

const queue = new Queue("bench", { connection: { host: "127.0.0.1", port } });
for (let left = count; left > 0; left -= BATCH) {
  await queue.addBulk(Array(Math.min(left, BATCH)).fill(job));
}
await queue.close();
