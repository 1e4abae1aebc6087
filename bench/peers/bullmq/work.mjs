// work.mjs PORT COUNT: completes the jobs of load.mjs, then prints how many it handled, and how
// many a second from the first to the last.
import { Worker } from "bullmq";

const [port, count] = process.argv.slice(2).map(Number);
// Ids are ticked off, so that a repeat cannot hide a loss.
const seen = new Uint8Array(count + 1);
let handled = 0;
let firstMs = 0;

/** @param {import("bullmq").Job} job */
async function handle(job) {
  const id = Number(job.id);
  if (seen[id]) return;
  seen[id] = 1;
  handled += 1;
  if (handled === 1) firstMs = performance.now();
  if (handled === count) {
    const perSecond = (handled * 1000) / (performance.now() - firstMs);
    console.log(JSON.stringify({ handled, per_second: perSecond }));
    // Closing waits until Redis has the running jobs as completed, so this one cannot await it.
    void worker.close();
  }
}

const connection = { host: "127.0.0.1", port };
const worker = new Worker("bench", handle, { connection, concurrency: 32 });
