// A pipe handler: handler = { type = "pipe", command = ["node", "pipe-handler.mjs"] }
import { createInterface } from "node:readline";

/** @param {{ value?: string | null }} message */
async function handle(message) {
  let address;
  try {
    address = JSON.parse(message.value ?? "").to.trim();
  } catch (error) {
    return { outcome: "reject", error: `not an email: ${error}` };
  }
  console.error(`sent to ${address}`); // The work goes here.
  return { outcome: "done" };
}

for await (const line of createInterface({ input: process.stdin })) {
  const message = JSON.parse(line);
  const reply = await handle(message).catch((error) => ({ outcome: "retry", error: `${error}` }));
  console.log(JSON.stringify({ id: message.id, ...reply }));
}
