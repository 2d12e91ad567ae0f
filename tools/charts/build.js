// Writes echarts.js and its licences into the package, which ships them.
import { readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const folder = "../../tracer/report/page";
const read = (path) => readFileSync(`node_modules/${path}`, "utf8").trim();
const { version } = JSON.parse(read("echarts/package.json"));

await build({
  entryPoints: ["entry.js"],
  outfile: `${folder}/echarts.js`,
  bundle: true,
  minify: true,
  globalName: "echarts",
  define: { "process.env.NODE_ENV": '"production"' },
  banner: { js: `/*! Part of Apache ECharts ${version}, bundled by tools/charts. Licences: echarts-licences.txt */` },
});

const licences = ["echarts/NOTICE", "echarts/LICENSE", "echarts/licenses/LICENSE-d3", "zrender/LICENSE", "tslib/LICENSE.txt"];
writeFileSync(`${folder}/echarts-licences.txt`, licences.map((path) => `== ${path}\n\n${read(path)}\n`).join("\n"));
