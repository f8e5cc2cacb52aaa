// @ts-check
// Makes and updates elements. Whatever the relay says goes into text nodes, never into markup.

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(tag: string, children: (Node | string)[], className?: string) => HTMLElement} */
export function html(tag, children, className = "") {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]) => Element} */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.append(...children);
  return element;
}

/** Leaves a node alone while any of it is selected. @type {(node: Node, text: string) => void} */
export function setText(node, text) {
  if (node.textContent !== text && !isSelected(node)) node.textContent = text;
}

/** @type {(node: Node) => boolean} */
export function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/** @type {WeakMap<Element, Map<string, HTMLElement>>} */
const childrenById = new WeakMap();

/**
 * Gives `parent` a child for each item, and reuses the one that the item had before. Moving a node would end a
 * selection or the focus in it, so such a node stays and the others move around it.
 * @template Item
 * @param {Element} parent
 * @param {Item[]} items
 * @param {(item: Item) => string} idOf
 * @param {() => HTMLElement} make
 * @param {(child: HTMLElement, item: Item) => void} fill
 */
export function reconcile(parent, items, idOf, make, fill) {
  const before = childrenById.get(parent) ?? new Map();
  /** @type {Map<string, HTMLElement>} */
  const after = new Map();
  for (const item of items) {
    let id = idOf(item);
    while (after.has(id)) id += "+";
    const child = before.get(id) ?? make();
    fill(child, item);
    after.set(id, child);
  }
  before.forEach((child, id) => after.has(id) || child.remove());
  childrenById.set(parent, after);

  let next = parent.firstElementChild;
  for (const child of after.values()) {
    const isHeld = child.isConnected && (isSelected(child) || child.contains(document.activeElement));
    if (child === next || isHeld) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}
