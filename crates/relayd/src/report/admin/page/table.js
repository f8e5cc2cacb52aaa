// @ts-check
// A table that can be searched and sorted, and that is updated in place.

import { html, reconcile, setText } from "./dom.js";

/**
 * `order` sorts it in place of its text, `whole` is what a click on it copies, and with `act` it is a button.
 * @typedef {{text: string, order?: number, whole?: string, act?: () => void}} Cell
 * @typedef {{id: string, cells: (Cell | string | null)[]}} Row
 * @typedef {{id: string, title: string, heads: string[], rows: Row[], count?: number, isSearched?: boolean}} Content
 */

/** @type {(cell: Cell | string | null) => Cell} */
const toCell = (cell) => (cell === null || typeof cell === "string" ? { text: cell ?? "–" } : cell);

/** The clipboard API is missing over plain HTTP, except on loopback. @type {(text: string) => void} */
function copy(text) {
  document.addEventListener("copy", (event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  document.execCommand("copy");
}

/** @type {(head: string) => HTMLElement} */
function makeCell(head) {
  const button = html("button", ["copy"], "copy");
  button.addEventListener("click", () => {
    copy(button.title);
    button.textContent = "copied";
    setTimeout(() => (button.textContent = "copy"), 1500);
  });
  const cell = html("td", [html("span", []), button, html("button", [], "act")]);
  cell.dataset.head = head;
  return cell;
}

/** @type {(row: HTMLElement, cells: Cell[]) => void} */
function fillRow(row, cells) {
  cells.forEach(({ text, whole, act }, column) => {
    const [span, button, action] = /** @type {HTMLCollectionOf<HTMLElement>} */ (row.children[column].children);
    setText(span, act ? "" : text);
    setText(action, act ? text : "");
    Object.assign(action, { hidden: !act, onclick: act });
    Object.assign(button, { hidden: whole === undefined, title: whole ?? "" });
  });
}

export class Table {
  /** @type {Content} */ #content;
  #search = "";
  #sort = { column: -1, sign: 1 };
  #title = html("h2", []);
  #body = html("tbody", []);
  /** @type {HTMLElement[]} */ #heads;
  /** @type {HTMLElement} */ element;

  /** @param {Content} content */
  constructor(content) {
    this.#content = content;
    this.#heads = content.heads.map((head, column) => {
      const button = html("button", [head]);
      button.addEventListener("click", () => this.#sortBy(column));
      const cell = html("th", [button]);
      cell.dataset.head = head;
      return cell;
    });
    const table = html("table", [html("thead", [html("tr", this.#heads)]), this.#body]);
    this.element = html("section", [this.#title, html("div", [table], "rows")]);
    this.element.id = content.id;
  }

  /** @param {number} column */
  #sortBy(column) {
    this.#sort = { column, sign: this.#sort.column === column ? -this.#sort.sign : 1 };
    this.#heads.forEach((head, place) => {
      head.ariaSort = place !== column ? null : this.#sort.sign > 0 ? "ascending" : "descending";
    });
    this.draw(this.#content, this.#search);
  }

  /** Returns how many rows it shows. @param {Content} content @param {string} search */
  draw(content, search) {
    this.#content = content;
    this.#search = search;
    const { title, heads, rows, count = rows.length } = content;
    const { column, sign } = this.#sort;
    const found = rows
      .map(({ id, cells }) => ({ id, cells: cells.map(toCell) }))
      .filter(({ cells }) => content.isSearched || cells.some(({ text, whole }) => `${text} ${whole ?? ""}`.toLowerCase().includes(search)));
    /** @type {(a: Cell, b: Cell) => number} */
    const compare = (a, b) => (a.order ?? 0) - (b.order ?? 0) || a.text.localeCompare(b.text, "en", { numeric: true });
    if (column >= 0) found.sort((a, b) => sign * compare(a.cells[column], b.cells[column]));

    setText(this.#title, !search && rows.length < count ? `${title}: the busiest ${rows.length} of ${count}` : title);
    this.element.hidden = found.length === 0;
    reconcile(this.#body, found, (row) => row.id, () => html("tr", heads.map(makeCell)), (row, { cells }) => fillRow(row, cells));
    return found.length;
  }
}
