// Batches over HTTP: handler = { type = "http", url = "http://127.0.0.1:8000/", batch = 100 }
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

/** @param {{ id: string, value?: string | null }} message */
async function handle({ id, value }) {
  let address;
  try {
    address = JSON.parse(value ?? "").to.trim();
  } catch (error) {
    return { id, outcome: "reject", error: `not an email: ${error}` };
  }
  console.error(`sent to ${address}`); // The work goes here.
  return { id, outcome: "done" };
}

createServer((request, response) => {
  json(request)
    .then((messages) => Promise.all(/** @type {{ id: string }[]} */ (messages).map(handle)))
    .then((replies) => response.end(JSON.stringify(replies)))
    .catch((error) => response.writeHead(500).end(`${error}`));
}).listen(Number(process.env.PORT ?? 8000), "127.0.0.1");
