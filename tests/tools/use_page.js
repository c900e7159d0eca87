// Uses a report as a reader would, and leaves what it saw in the page.
{
  const find = (selector) => document.querySelector(selector);
  const column = (index) => [...find("#modules tbody").rows].map((row) => row.cells[index]);
  const point = (type, x) => {
    const { left, top } = find("#memory").getBoundingClientRect();
    find("#memory").dispatchEvent(new PointerEvent(type, { clientX: left + x, clientY: top + 100 }));
  };
  const coloursOf = (canvas) => {
    const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
    const hex = (pixel) => [0, 8, 16].map((shift) => ((pixel >>> shift) & 255).toString(16).padStart(2, "0")).join("");
    return [...new Set(pixels)].map((pixel) => "#" + hex(pixel));
  };
  const sortedSizes = () => {
    const heading = [...document.querySelectorAll("#modules th")].findIndex((th) => th.textContent === "asked for");
    document.querySelectorAll("#modules th button")[heading].click();
    return column(heading).map((cell) => Number(cell.title.replaceAll(",", "")));
  };

  const seen = { errors, title: document.title, images: document.images.length, colours: {} };
  for (const canvas of document.querySelectorAll("canvas")) seen.colours[canvas.id] = coloursOf(canvas);
  seen.names = column(0).map((cell) => cell.textContent);
  seen.descending = sortedSizes();
  seen.ascending = sortedSizes();
  if (find("#modules input")) {
    find("#modules input").value = "FC";
    find("#modules input").dispatchEvent(new Event("input"));
    seen.filtered = column(0).map((cell) => cell.textContent);
  }
  point("pointermove", 600);
  seen.tooltip = find("#tooltip").textContent;
  const whole = find("#arena").toDataURL();
  point("pointerdown", 300);
  point("pointerup", 500);
  seen.zooms = find("#arena").toDataURL() !== whole;
  document.body.append(Object.assign(document.createElement("pre"), { id: "seen", textContent: JSON.stringify(seen) }));
}
