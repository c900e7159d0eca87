// Strings among the children become text nodes, never markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const textColumn = (heading, key) => ({ heading, value: (row) => [row[key] ?? ""].flat().join("\n") });
const numberColumn = (heading, key, format = (count) => count.toLocaleString("en")) => ({ heading, value: (row) => row[key], format });

// Sorted by a click on a heading. It shows a page of rows at a time, so that thousands stay quick.
function showTable(container, columns, rows, total = null) {
  const PAGE = 50;
  const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
  const state = { column: null, sign: 1, first: 0 };
  const cell = (column, row) => {
    const value = column.value(row);
    if (!column.format) return element("td", { title: value }, value);
    return element("td", { className: "number", title: value.toLocaleString("en") }, column.format(value));
  };
  const line = (row) => element("tr", {}, ...columns.map((column) => cell(column, row)));
  const change = (changes) => {
    Object.assign(state, changes);
    render();
  };

  const headings = columns.map((column) => {
    const sort = () => change({ column, sign: state.column === column ? -state.sign : column.format ? -1 : 1, first: 0 });
    return element("th", { className: column.format ? "number" : "" }, element("button", { onclick: sort }, column.heading));
  });
  const body = element("tbody");
  const filter = element("input", { type: "search", placeholder: "filter", ariaLabel: "filter", oninput: () => change({ first: 0 }) });
  const previous = element("button", { onclick: () => change({ first: state.first - PAGE }) }, "previous");
  const next = element("button", { onclick: () => change({ first: state.first + PAGE }) }, "next");
  const position = element("span", { className: "quiet" });

  function render() {
    const wanted = filter.value.toLowerCase();
    const shown = rows.filter((row) => columns.some((c) => !c.format && c.value(row).toLowerCase().includes(wanted)));
    const { column, sign, first } = state;
    const compare = column?.format ? (a, b) => a - b : compareText;
    if (column) shown.sort((a, b) => sign * compare(column.value(a), column.value(b)));
    body.replaceChildren(...shown.slice(first, first + PAGE).map(line));
    headings.forEach((heading, i) => {
      heading.setAttribute("aria-sort", columns[i] !== column ? "none" : sign > 0 ? "ascending" : "descending");
    });
    previous.disabled = first === 0;
    next.disabled = first + PAGE >= shown.length;
    position.textContent = `rows ${Math.min(first + 1, shown.length)} to ${Math.min(first + PAGE, shown.length)} of ${shown.length}`;
  }

  if (rows.length > PAGE) container.append(element("div", { className: "controls" }, filter, previous, next, position));
  const foot = element("tfoot", {}, ...(total ? [line(total)] : []));
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body, foot);
  container.append(element("div", { className: "scroller" }, table));
  render();
}
