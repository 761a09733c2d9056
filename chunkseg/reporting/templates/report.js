"use strict";
// The document holds one page of rows at a time. User-supplied text is assigned only to `textContent`.
const ROWS_PER_PAGE = 200;
const ROWS_PER_PAGE_WITH_THUMBNAILS = 25;

const { columns, rows } = JSON.parse(document.getElementById("table-data").textContent);
const table = document.getElementById("subjects");
const searchInput = document.getElementById("search");
const thumbnailCheckbox = document.getElementById("show-thumbnails");
const [previousButton, pageLabel, nextButton] = document.querySelector(".pager").children;
const imageDialog = document.querySelector("dialog");
const collator = new Intl.Collator(undefined, { numeric: true });

let sortOrder = null; // { columnIndex, sign }, or null for the order of `rows`: worst first
let pageIndex = 0;

function findColumnIndex(name) {
  return columns.findIndex((column) => column.name === name);
}

function appendElement(parent, tagName, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tagName), properties));
}

function compareRows(firstRow, secondRow) {
  const { columnIndex, sign } = sortOrder;
  const firstCell = firstRow.cells[columnIndex];
  const secondCell = secondRow.cells[columnIndex];
  if (!firstCell || !secondCell) return !firstCell - !secondCell; // empty cells sort last in both directions
  if (columns[columnIndex].isNumeric) return sign * (firstRow.numbers[columnIndex] - secondRow.numbers[columnIndex]);
  return sign * collator.compare(firstCell, secondCell);
}

function matchesFilters(row) {
  return filters.every(({ select, columnIndex }) => !select.selectedIndex || row.cells[columnIndex] === select.value);
}

function matchesQuery(row, query) {
  return row.cells.some((cell, index) => !columns[index].isNumeric && cell.toLowerCase().includes(query));
}

function selectRows() {
  const query = searchInput.value.trim().toLowerCase();
  const selectedRows = rows.filter((row) => matchesFilters(row) && matchesQuery(row, query));
  return sortOrder ? selectedRows.sort(compareRows) : selectedRows;
}

function appendRow(row) {
  const body = appendElement(table, "tbody");
  const tableRow = appendElement(body, "tr");
  columns.forEach(({ name, isNumeric }, index) => {
    const cell = appendElement(tableRow, "td", { textContent: row.cells[index] });
    cell.dataset.column = name;
    if (isNumeric) cell.className = "numeric";
    else if (name === "status") cell.className = row.cells[index];
  });
  if (thumbnailCheckbox.checked && row.thumbnails.length) appendThumbnails(body, row);
}

function appendThumbnails(body, row) {
  const cell = appendElement(appendElement(body, "tr"), "td", { colSpan: columns.length });
  const container = appendElement(cell, "div", { className: "thumbnails" });
  const subjectName = row.cells[findColumnIndex("subject")];
  for (const [caption, url] of row.thumbnails) {
    const figure = appendElement(container, "figure");
    const onclick = () => openImageDialog(url, `${subjectName}: ${caption}`);
    appendElement(figure, "img", { src: url, alt: caption, onclick });
    appendElement(figure, "figcaption", { textContent: caption });
  }
}

function openImageDialog(url, caption) {
  imageDialog.querySelector("img").src = url;
  imageDialog.querySelector("p").textContent = caption;
  imageDialog.showModal();
}

function renderPage(newPageIndex = 0) {
  pageIndex = newPageIndex;
  const selectedRows = selectRows();
  const pageSize = thumbnailCheckbox.checked ? ROWS_PER_PAGE_WITH_THUMBNAILS : ROWS_PER_PAGE;
  const start = pageIndex * pageSize;
  const stop = Math.min(start + pageSize, selectedRows.length);
  table.replaceChildren(table.tHead);
  selectedRows.slice(start, stop).forEach(appendRow);
  const sortDirection = sortOrder?.sign > 0 ? "ascending" : "descending";
  headerCells.forEach((headerCell, index) => {
    headerCell.ariaSort = sortOrder?.columnIndex === index ? sortDirection : null;
  });
  pageLabel.textContent = selectedRows.length ? `${start + 1}–${stop} of ${selectedRows.length}` : "No match";
  previousButton.disabled = start === 0;
  nextButton.disabled = stop === selectedRows.length;
  table.parentElement.scrollTop = 0;
}

function setSortOrder(newSortOrder) {
  sortOrder = newSortOrder;
  renderPage();
}

function toggleSortOrder(columnIndex) {
  const sign = sortOrder?.columnIndex === columnIndex ? -sortOrder.sign : 1;
  setSortOrder({ columnIndex, sign });
}

const headerCells = columns.map(({ name, isNumeric }, columnIndex) => {
  const headerCell = appendElement(table.tHead.rows[0], "th", { className: isNumeric ? "numeric" : "" });
  appendElement(headerCell, "button", { textContent: name, onclick: () => toggleSortOrder(columnIndex) });
  return headerCell;
});

const filters = [...document.querySelectorAll("select")].map((select) => {
  const columnIndex = findColumnIndex(select.id);
  const values = [...new Set(rows.map((row) => row.cells[columnIndex]))].sort(collator.compare);
  for (const value of values) appendElement(select, "option", { value, textContent: value || "(none)" });
  select.hidden = values.length < 2;
  return { select, columnIndex };
});

for (const control of document.querySelectorAll("input, select")) control.oninput = () => renderPage();
previousButton.onclick = () => renderPage(pageIndex - 1);
nextButton.onclick = () => renderPage(pageIndex + 1);
document.getElementById("worst-first").onclick = () => setSortOrder(null);
imageDialog.onclick = () => imageDialog.close();
renderPage();
