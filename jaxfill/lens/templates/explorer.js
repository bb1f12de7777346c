// The layer-by-position explorer. `explorer.py` describes its data.
const PIN_COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#8a6d00", "#56b4e9"];

function explorer(root) {
  const data = dataOf(root);
  const pins = new Set(data.words.map((word) => word.id));
  const last = data.positions.length - 1;
  let view = data.views[0];
  let held = [Math.floor((data.layers.length * 2) / 3), last];

  const token = (label) => element("bdi", { class: "mono" }, label);
  const sighting = ([id, rank, mouth, status, copy]) => ({
    id, rank, mouth, label: data.labels[id], marks: data.statuses[status] + (copy ? " copy" : ""),
  });
  const cell = (row, column) => view.cells[column][row];
  // A word that was not tracked has a known rank only where it is among the top tokens.
  const find = (id, row, column) => {
    const found = cell(row, column).flat().find((each) => each[0] === id);
    return found && sighting(found);
  };
  const colour = (id) => PIN_COLOURS[[...pins].indexOf(id) % PIN_COLOURS.length];

  const lenses = element("select", { name: "lens" }, data.views.map((each) => element("option", {}, each.lens)));
  const shown = element("select", { name: "shown" });
  const pane = element("div", { class: "scroll", tabindex: 0, "aria-label": "Layers by positions" });
  const aside = element("aside");
  root.append(
    element("p", { class: "prompt" }, data.tokens.map(token)),
    element("div", { class: "controls" }, element("label", {}, "Lens ", lenses), element("label", {}, "Cells show ", shown)),
    element("div", { class: "panes" }, pane, aside),
  );

  function gridCell(row, column) {
    const top = shown.value === "top";
    const seen = top ? sighting(cell(row, column)[0][0]) : find(Number(shown.value), row, column);
    const marks = (seen ? seen.marks : "unread") + (view.fitted[column] ? "" : " unfitted");
    const content = seen ? [token(top ? seen.label : seen.rank), element("sup", {}, seen.mouth)] : "–";
    return element("td", { class: marks }, content);
  }

  function drawGrid() {
    const across = (name, make) =>
      element("tr", {}, element("th", {}, name), data.positions.map((_, column) => make(column)));
    const heading = (column) =>
      element("th", {}, element("small", {}, data.positions[column]), token(data.tokens[data.positions[column]]));
    pane.replaceChildren(element("table", { class: "grid mono" },
      element("thead", {}, across("layer", heading)),
      element("tbody", {}, data.layers.map((layer, row) => across(layer, (column) => gridCell(row, column)))),
      element("tfoot", {}, across("mouth", (column) => element("td", {}, token(data.mouth[column])))),
    ));
    hold(held);
  }

  function drawChoices() {
    const before = shown.value;
    shown.replaceChildren(
      element("option", { value: "top" }, "the top token"),
      ...[...pins].map((id) => element("option", { value: id }, `the rank of ${data.labels[id]}`)),
    );
    shown.value = pins.has(Number(before || NaN)) ? before : "top";
  }

  function listing(kind, rows) {
    const line = (seen) => {
      const pinned = pins.has(seen.id);
      const button = element("button", {}, pinned ? "unpin" : "pin");
      button.onclick = () => {
        if (!pins.delete(seen.id)) pins.add(seen.id);
        drawChoices();
        drawGrid();
      };
      const dot = pinned ? element("span", { style: `color: ${colour(seen.id)}` }, "● ") : "";
      const cells = [seen.rank ?? "–", [dot, token(seen.label)], seen.mouth ?? "–", button];
      return element("tr", { class: seen.marks ?? "unread" }, cells.map((each) => element("td", {}, each)));
    };
    const header = ["rank", "token", "mouth", ""].map((name) => element("th", {}, name));
    return element("table", { class: kind }, element("tr", {}, header), rows.map(line));
  }

  function chart(row, column) {
    const series = [...pins].map((id) => [id, data.layers.map((_, at) => find(id, at, column)?.rank)]);
    const worst = Math.max(100, ...series.flatMap(([, ranks]) => ranks.map((rank) => rank ?? 0)));
    const [low, high] = [Math.min(...data.layers), Math.max(...data.layers)];
    const x = (at) => 44 + (256 * (data.layers[at] - low)) / (high - low || 1);
    const y = (rank) => 8 + (130 * Math.log1p(rank)) / Math.log1p(worst);
    const line = (x1, y1, x2, y2, stroke, width = 1) =>
      element("svg:line", { x1, y1, x2, y2, stroke, "stroke-width": width });
    const text = (x, y, anchor, label) => element("svg:text", { x, y, "text-anchor": anchor }, label);
    const parts = [0, 10, 100, 1e3, 1e4, 1e5].filter((rank) => rank <= worst).flatMap((rank) =>
      [line(44, y(rank), 300, y(rank), "#dde1e8"), text(38, y(rank) + 3, "end", rank)]);
    parts.push(line(x(row), 4, x(row), 142, "#9aa3b2"), text(44, 156, "start", `layer ${low}`), text(300, 156, "end", high));
    for (const [id, ranks] of series) {
      ranks.forEach((rank, at) => {
        if (rank === undefined) return;
        parts.push(element("svg:circle", { cx: x(at), cy: y(rank), r: 2.2, fill: colour(id) }));
        if (ranks[at - 1] !== undefined) parts.push(line(x(at - 1), y(ranks[at - 1]), x(at), y(rank), colour(id), 1.6));
      });
    }
    return element("svg:svg", { viewBox: "0 0 310 160", role: "img", "aria-label": "Rank by layer" }, parts);
  }

  function drawAside([row, column]) {
    const position = data.positions[column];
    const [top] = cell(row, column);
    const note = (...content) => element("p", { class: "note" }, ...content);
    aside.replaceChildren(
      element("h3", {}, `Layer ${data.layers[row]}, position ${position}: `, token(data.tokens[position])),
      listing("top", top.map(sighting)),
      element("h3", {}, "Pinned words: rank across layers"),
    );
    if (!pins.size) return aside.append(note("Pin a token above to follow it."));
    const pinned = [...pins].map((id) => find(id, row, column) ?? { id, label: data.labels[id] });
    aside.append(chart(row, column), listing("pinned", pinned));
    if ([...pins].some((id) => !data.words.some((word) => word.id === id))) {
      aside.append(note(`A word that was not tracked shows only where it is in the top ${top.length}.`));
    }
    for (const word of data.words.filter((each) => pins.has(each.id) && each.pieces.length > 1)) {
      aside.append(note("“", token(word.word), "” is followed by the first of its tokens: ", token(word.pieces.join(" "))));
    }
  }

  function hold(place) {
    held = place;
    pane.querySelector(".chosen")?.classList.remove("chosen");
    pane.querySelector("tbody").rows[held[0]].cells[held[1] + 1].classList.add("chosen");
    drawAside(held);
  }

  const placeOf = (event) => {
    const target = event.target.closest("tbody td");
    return target && [target.parentNode.sectionRowIndex, target.cellIndex - 1];
  };
  pane.onmouseover = (event) => drawAside(placeOf(event) ?? held);
  pane.onmouseleave = () => drawAside(held);
  pane.onclick = (event) => hold(placeOf(event) ?? held);
  pane.onkeydown = (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    hold([data.layers.length - 1, last].map((most, axis) => Math.max(0, Math.min(most, held[axis] + step[axis]))));
    pane.querySelector(".chosen").scrollIntoView({ block: "nearest", inline: "center" });
  };
  lenses.onchange = () => {
    view = data.views[lenses.selectedIndex];
    drawGrid();
  };
  shown.onchange = drawGrid;
  drawChoices();
  drawGrid();
  pane.scrollLeft = pane.scrollWidth;
}

document.querySelectorAll(".explorer").forEach(explorer);
