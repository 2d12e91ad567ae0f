// The sortable, searchable table. A click on a layer or module opens its operators.

const PAGE_ROWS = 200;

const COLUMNS = {
  name: { heading: "Name" },
  op: { heading: "Operator" },
  kind: { heading: "Kind" },
  phase: { heading: "Phase" },
  params: { heading: "Parameters", show: whole },
  calls: { heading: "Calls", show: whole },
  flops: { heading: "FLOPs", show: flops },
  share: { heading: "Share", show: percent },
  bytes: { heading: "Bytes", show: size },
  source: { heading: "Source" },
  shapes: { heading: "Shapes" },
};
const SUM_COLUMNS = ["name", "flops", "share", "bytes", "params"];
const OPERATOR_COLUMNS = ["name", "op", "kind", "phase", "calls", "flops", "share", "bytes", "source", "shapes"];

function operatorRows() {
  return data.modules.flatMap(([name, layer, , sequence]) =>
    data.sequences[sequence].map(([place, calls]) => {
      const kernel = data.kernels[place];
      const words = [name, kernel.op, kernel.kind, kernel.phase, kernel.source, kernel.shapes].join(" ").toLowerCase();
      return { ...kernel, name, layer, calls, words, flops: calls * kernel.flops, bytes: calls * kernel.bytes };
    }),
  );
}

/** One row for each value of `key`, which a search finds by any of its operators. */
function sumRows(operators, key) {
  const rows = new Map();
  for (const [name, layer, params] of data.modules) {
    const label = { name, layer }[key];
    if (!rows.has(label)) rows.set(label, { name: label, params: 0, flops: 0, bytes: 0, operators: [] });
    rows.get(label).params += params;
  }
  for (const operator of operators) {
    const row = rows.get(operator[key]);
    row.flops += operator.flops;
    row.bytes += operator.bytes;
    row.operators.push(operator);
  }
  return [...rows.values()].filter((row) => row.params || row.operators.length);
}

function mountTable() {
  const operators = operatorRows();
  const levels = { operators, modules: sumRows(operators, "name"), layers: sumRows(operators, "layer") };
  for (const row of Object.values(levels).flat()) row.share = row.flops / (data.flops || 1);
  const view = { level: "layers", scope: null, sortKey: null, direction: -1, limit: PAGE_ROWS };

  function matching() {
    const terms = byId("search").value.toLowerCase().split(/\s+/);
    const hasTerms = (words) => terms.every((term) => words.includes(term));
    const found = (row) => hasTerms(row.words ?? row.name.toLowerCase()) || row.operators?.some(found);
    const rows = (view.scope?.operators ?? levels[view.level]).filter(found);
    const { sortKey, direction } = view;
    const order = COLUMNS[sortKey]?.show ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    return sortKey ? rows.sort((a, b) => direction * order(a[sortKey], b[sortKey])) : rows;
  }

  function headingCell(key) {
    const { heading, show } = COLUMNS[key];
    const onclick = () => {
      change({ sortKey: key, direction: view.sortKey === key ? -view.direction : show ? -1 : 1 });
      byId("costs").querySelector("[aria-sort] button").focus();
    };
    const cell = element("th", { className: show ? "number" : "" }, element("button", { onclick }, heading));
    if (view.sortKey === key) cell.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    return cell;
  }

  function bodyCell(row, key) {
    const { show } = COLUMNS[key];
    if (show) return element("td", { className: "number" }, show(row[key]));
    if (key !== "name" || !row.operators) return element("td", {}, row[key]);
    const onclick = () => {
      pressLevel("operators");
      change({ scope: row });
    };
    return element("td", {}, element("button", { className: "link", onclick }, row.name));
  }

  function change(changes) {
    Object.assign(view, { limit: PAGE_ROWS }, changes);
    const keys = view.level === "operators" ? OPERATOR_COLUMNS : SUM_COLUMNS;
    const rows = matching();
    const shown = rows.slice(0, view.limit);
    const table = byId("costs");
    table.tHead.replaceChildren(element("tr", {}, ...keys.map(headingCell)));
    table.tBodies[0].replaceChildren(...shown.map((row) => element("tr", {}, ...keys.map((key) => bodyCell(row, key)))));
    const counted = shown.length < rows.length ? `${whole(shown.length)} of ${whole(rows.length)}` : whole(rows.length);
    const hint = view.level === "operators" ? "Views, which cost nothing, are left out." : "Click a name for its operators.";
    byId("showing").textContent = `Rows: ${counted}. ${hint}`;
    byId("more").hidden = shown.length === rows.length;
    Object.assign(byId("scope"), { hidden: !view.scope, textContent: `Only in ${view.scope?.name}: show all` });
  }

  const pressLevel = makeSwitch("levels", (level) => change({ level, scope: null, sortKey: null }));
  byId("search").oninput = () => change({});
  byId("scope").onclick = () => change({ scope: null });
  byId("more").onclick = () => change({ limit: view.limit + 5 * PAGE_ROWS });
  change({});
}

mountTable();
