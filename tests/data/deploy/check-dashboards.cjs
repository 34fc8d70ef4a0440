// Checks the dashboards given as arguments against Grafana's own types and units, and prints each fault.
const fs = require("node:fs");
const path = require("node:path");
const ts = require("typescript");

globalThis.navigator ??= { userAgent: "", languages: ["en"] }; // @grafana/data reads it as it loads
const units = require("@grafana/data").getValueFormatterIndex();

const types = path.resolve(path.dirname(require.resolve("@grafana/schema")), "../types");
const panelTypes = (kind) => `import("${types}/raw/composable/${kind}/panelcfg/x/types.gen")`;
const CUSTOM = { timeseries: "S.GraphFieldConfig", table: "S.TableFieldOptions", heatmap: `${panelTypes("heatmap")}.FieldConfig` };

// JSON holds an enum's value, where TypeScript would want its member. Grafana fills in the options that are left out.
const lines = [
  `import * as S from "${types}/index";`,
  "type Json<T> = unknown extends T ? T : T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;",
  "type Some<T> = unknown extends T ? T : T extends object ? { [K in keyof T]?: Some<T[K]> } : T;",
];
const expect = (type, value) => lines.push(`const v${lines.length}: ${type} = ${JSON.stringify(value)};`);
const faults = [];

function checkUnits(value) {
  if (value === null || typeof value !== "object") return;
  const unit = value.id === "unit" ? value.value : value.unit;
  if (unit !== undefined && !(unit in units)) faults.push(`unknown unit ${unit}`);
  Object.values(value).forEach(checkUnits);
}

for (const file of process.argv.slice(2)) {
  const dashboard = JSON.parse(fs.readFileSync(file, "utf8"));
  checkUnits(dashboard);
  // The Prometheus data source adds these to an annotation.
  const list = dashboard.annotations?.list?.map(({ expr, step, titleFormat, textFormat, ...rest }) => rest);
  expect("Json<S.Dashboard>", { ...dashboard, annotations: { list } });
  for (const panel of dashboard.panels.flatMap((panel) => panel.panels ?? [panel])) {
    expect(`Some<Json<${panelTypes(panel.type)}.Options>>`, panel.options);
    if (panel.fieldConfig.defaults.custom) expect(`Some<Json<${CUSTOM[panel.type]}>>`, panel.fieldConfig.defaults.custom);
  }
}

fs.writeFileSync("dashboards.ts", lines.join("\n"));
const options = { strict: true, noEmit: true, skipLibCheck: true, types: [], lib: ["lib.es2020.d.ts"] };
for (const fault of ts.getPreEmitDiagnostics(ts.createProgram(["dashboards.ts"], options))) {
  faults.push(ts.flattenDiagnosticMessageText(fault.messageText, " ").slice(-400));
}
faults.forEach((fault) => console.log(fault));
