// The audit's slider and the lists of trials. `trials.py` makes their data.
const ROWS_AT_ONCE = 100;
const MOST_CHOICES = 12;

function mouthSlider(root) {
  const data = dataOf(root);
  const slider = element("input", { type: "range", min: 0, max: data.ranks.length - 1, value: data.start });
  const rank = element("output");
  const table = element("table", { class: "bars" });
  const percent = (share) => `${(100 * share).toFixed(1)}%`;
  const mark = (name, from, to) =>
    element("span", { class: name, style: `left: ${percent(from)}; width: ${percent(to - from)}` });

  function line({ family, lens, words, stops }, index) {
    const { count, low, high, floor } = stops[slider.value];
    const first = data.rows[index - 1]?.family !== family;
    const marks = [mark(lens === "logit" ? "bar" : "bar fitted", 0, count / words)];
    if (low != null) marks.push(mark("interval", low, high));
    if (floor != null) marks.push(mark("floor", floor, floor));
    const floorText = floor === undefined ? "floor not stored" : floor === null ? "no floor" : `floor ${percent(floor)}`;
    return element("tr", { class: first ? "first" : "" },
      element("th", {}, first ? family : ""), element("td", {}, lens), element("td", { class: "track" }, marks),
      [percent(count / words), `${count}/${words}`, floorText].map((text) => element("td", {}, text)));
  }

  slider.oninput = () => {
    rank.textContent = data.ranks[slider.value];
    table.replaceChildren(...data.rows.map(line));
  };
  root.append(
    element("label", { class: "controls" }, "Covert from mouth rank", slider, rank),
    element("div", { class: "scroll" }, table),
  );
  slider.oninput();
}

function trialList(root) {
  const { columns, rows, total } = dataOf(root);
  const search = element("input", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const filters = columns.flatMap((name, column) => {
    const values = [...new Set(rows.map((row) => row[column]))].sort();
    if (values.length < 2 || values.length > MOST_CHOICES || values.some((value) => value.length > 24)) return [];
    const options = ["any", ...values].map((value) => element("option", {}, value || "(none)"));
    return [{ name, column, values, select: element("select", { name }, options) }];
  });
  const count = element("output");
  const more = element("button", {}, "Show more");
  const body = element("tbody");
  let limit;

  function draw(most) {
    limit = most;
    const wanted = search.value.toLowerCase();
    const chosen = filters.filter(({ select }) => select.selectedIndex);
    const found = rows.filter((row) =>
      chosen.every(({ column, values, select }) => row[column] === values[select.selectedIndex - 1]) &&
      row.some((cell) => cell.toLowerCase().includes(wanted)));
    count.textContent = `${found.length} of ${rows.length}${rows.length < total ? " on this page" : ""}`;
    more.hidden = found.length <= limit;
    body.replaceChildren(...found.slice(0, limit).map((row) =>
      element("tr", {}, row.map((cell) => element("td", { class: cell.length > 24 ? "long" : "" }, cell)))));
  }

  const controls = element("div", { class: "controls" },
    search, filters.map(({ name, select }) => element("label", {}, `${name} `, select)), count);
  const header = element("thead", {}, element("tr", {}, columns.map((name) => element("th", {}, name))));
  controls.oninput = () => draw(ROWS_AT_ONCE);
  more.onclick = () => draw(limit + ROWS_AT_ONCE);
  root.append(controls, element("div", { class: "scroll" }, element("table", {}, header, body)), more);
  draw(ROWS_AT_ONCE);
}

document.querySelectorAll(".sweep").forEach(mouthSlider);
for (const root of document.querySelectorAll(".trials")) {
  root.addEventListener("toggle", () => trialList(root), { once: true });
}
