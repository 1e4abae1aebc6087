// Writes web/types.d.ts, which `tsc` checks the page against, from the schemas in openapi.json.

import { readFileSync, writeFileSync } from "node:fs";
import { compile } from "json-schema-to-typescript";

const document = readFileSync("openapi.json", "utf8");
// The generator only exports the schemas that it finds under `$defs`.
const { components } = JSON.parse(document.replaceAll("#/components/schemas/", "#/$defs/"));
const types = await compile({ type: "object", $defs: components.schemas }, "Schemas", {
  bannerComment: "// Generated from openapi.json by `npm run types`.",
  unreachableDefinitions: true,
});
writeFileSync("web/types.d.ts", types);
