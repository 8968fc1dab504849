// The tabs that list findings, groups, classes and errors. Long lists are rendered page by page.

const PAGE_SIZE = 24;
const MAX_PRINTED_ITEMS = 1000;
const MEAN_CANVAS_SIZE = 128;

/** Append the first page of `items` to `container`, and return a button that appends more. */
function createPager(container, items, createItem) {
  let shownCount = 0;
  const button = createElement("button", { className: "more", onclick: () => button.showItems(shownCount + 4 * PAGE_SIZE) });
  button.showItems = (count) => {
    container.append(...items.slice(shownCount, count).map(createItem));
    shownCount = Math.max(shownCount, count);
    button.hidden = shownCount >= items.length;
    button.textContent = `Show more (${formatCount(shownCount)} of ${formatCount(items.length)} shown)`;
  };
  button.showItems(PAGE_SIZE);
  return button;
}

function renderList(id, className, items, createItem) {
  const list = createElement("div", { className });
  getElement(id).replaceChildren(list, createPager(list, items, createItem));
}

/** Return the elements of a `Table` of tables.py. A narrow screen stacks each row's labelled cells. */
function createTable({ headers, rows }) {
  const createRow = ({ cells: [label, ...values], filters, badge }) => createElement("tr", {},
    createElement("th", { scope: "row" },
      filters ? createGalleryLink(filters, label) : label, badge && createSpan("badge bad-badge", badge)),
    ...values.map((value, index) => {
      const cell = createElement("td", {}, value);
      cell.dataset.label = headers[index + 1];
      return cell;
    }));
  const body = createElement("tbody");
  const head = createElement("thead", {},
    createElement("tr", {}, ...headers.map((header) => createElement("th", { scope: "col" }, header))));
  return [createElement("table", { className: "stacking" }, head, body), createPager(body, rows, createRow)];
}

function renderTable(id, table) {
  getElement(id).replaceChildren(...createTable(table));
}

function createFindingCard(finding) {
  return createElement("article", { className: "finding" },
    createElement("div", { className: "finding-head" },
      createElement("h3", {}, finding.title),
      createSpan("strengths", ...finding.strengths.map(({ value, text }, modelIndex) => createSpan("strength",
        createModelTag(modelIndex), value !== null && createElement("meter", { value }), text)))),
    createElement("p", { className: "sentence" }, finding.sentence),
    finding.strip && createElement("figure", {},
      createElement("div", { className: "scrolling" }, createElement("img", { src: finding.strip, alt: finding.caption })),
      createElement("figcaption", { className: "small muted" }, finding.caption)),
    ...(finding.table.rows.length ? createTable(finding.table) : []),
    finding.linkText && createGalleryLink({ subset: finding.subset }, finding.linkText));
}

function createMeanCard({ label, count, heatmaps, limit }) {
  const card = createGalleryLink({ explained: label },
    createSpan("sides", ...heatmaps.map((heatmap, modelIndex) => createSpan("side",
      createSpan("frame", createPlainHeatmap(heatmap, limit, MEAN_CANVAS_SIZE)),
      isComparison && createCardLine("", createModelTag(modelIndex))))),
    createLegend(`−${formatNumber(limit)}`, `+${formatNumber(limit)}`),
    createCardLine("", createElement("b", {}, label), createSpan("count muted", formatCount(count))));
  card.className = "card mean";
  return card;
}

const TAB_RENDERERS = {
  findings() {
    for (const [id, findings] of Object.entries(data.findings)) {
      renderList(id, "", findings, createFindingCard);
    }
    renderTable("coverage", data.tables.coverage);
  },
  groups: () => renderTable("groups", data.tables.groups),
  classes() {
    const pattern = createSearchPattern(controls.class.value);
    const { headers, rows } = data.tables.classes;
    renderTable("classes", { headers, rows: rows.filter(({ cells }) => pattern.test(cells[0])) });
    renderList("mean-heatmaps", "grid", data.meanHeatmaps.filter(({ label }) => pattern.test(label)), createMeanCard);
  },
  errors: () => renderTable("errors", data.tables.errors),
};

addEventListener("beforeprint", () => {
  for (const button of document.querySelectorAll("section:not([hidden]) .more")) button.showItems(MAX_PRINTED_ITEMS);
});
