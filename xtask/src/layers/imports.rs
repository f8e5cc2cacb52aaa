//! Reads a crate's modules, and resolves each path in them to the file that defines the item.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, Lit, Meta, UseTree, Visibility};

use super::graph::Graph;
use crate::workspace::Result;

/// The text of a file under `src`, if it exists.
type Read<'a> = &'a dyn Fn(&str) -> Option<String>;
type Path = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    /// Where its children's files are: empty, or with a slash at the end.
    folder: String,
    parent: Option<usize>,
    root: usize,
    /// Lists and not maps, since `cfg` and namespaces let a name stand for several things.
    names: Vec<(String, Target)>,
    imports: Vec<(String, Path)>,
    globs: Vec<Path>,
    /// Every path that it mentions, other than to re-export it.
    mentions: BTreeSet<Path>,
}

/// Each holds the index of a module: itself, or the one that defines the item.
#[derive(Clone, Copy)]
enum Target {
    Module(usize),
    Item(usize),
}

pub fn graph(read: Read) -> Result<Graph> {
    let mut reader = Reader { read, modules: Vec::new(), current: 0, problem: None };
    for file in ["lib.rs", "main.rs"].into_iter().filter(|file| read(file).is_some()) {
        reader.current = reader.modules.len();
        reader.modules.push(Module { file: file.into(), root: reader.current, ..Module::default() });
        reader.read_file();
    }
    let Reader { modules, problem: None, .. } = reader else {
        return Err(reader.problem.unwrap_or_default());
    };
    if modules.is_empty() {
        return Err("there is no lib.rs and no main.rs".into());
    }
    let mut files: BTreeMap<String, BTreeMap<String, String>> = BTreeMap::new();
    for (index, module) in modules.iter().enumerate() {
        let imports = files.entry(module.file.clone()).or_default();
        for path in &module.mentions {
            for target in (Resolver { modules: &modules, open: Vec::new() }).resolve(index, path) {
                if let Target::Item(owner) = target
                    && modules[owner].file != module.file
                {
                    imports.entry(modules[owner].file.clone()).or_insert_with(|| path.join("::"));
                }
            }
        }
    }
    Ok(Graph(files))
}

struct Resolver<'a> {
    modules: &'a [Module],
    /// The look-ups in progress, since globs may refer to each other.
    open: Vec<(usize, &'a str)>,
}

impl<'a> Resolver<'a> {
    /// Empty for a local variable or another crate's item.
    fn resolve(&mut self, from: usize, path: &'a [String]) -> Vec<Target> {
        let Some((first, rest)) = path.split_first() else { return Vec::new() };
        let mut targets = self.look_up(from, first);
        for name in rest {
            // Of a module and a function with one name, only the module can have a path go on.
            if targets.iter().any(|target| matches!(target, Target::Module(_))) {
                targets.retain(|target| matches!(target, Target::Module(_)));
            }
            let step = |target| match target {
                Target::Module(module) if name != "*" => self.look_up(module, name),
                Target::Module(module) | Target::Item(module) => vec![Target::Item(module)],
            };
            targets = targets.into_iter().flat_map(step).collect();
        }
        targets
    }

    fn look_up(&mut self, index: usize, name: &'a str) -> Vec<Target> {
        let module = &self.modules[index];
        match name {
            "crate" => return vec![Target::Module(module.root)],
            "self" => return vec![Target::Module(index)],
            "super" => return module.parent.map(Target::Module).into_iter().collect(),
            _ => {}
        }
        let mut targets: Vec<_> = module.names.iter().filter(|it| it.0 == name).map(|it| it.1).collect();
        if self.open.contains(&(index, name)) {
            return targets;
        }
        self.open.push((index, name));
        for (_, path) in module.imports.iter().filter(|import| import.0 == name) {
            targets.extend(self.resolve(index, path));
        }
        if targets.is_empty() && !module.imports.iter().any(|import| import.0 == name) {
            for glob in &module.globs {
                for source in self.resolve(index, glob) {
                    if let Target::Module(source) = source {
                        targets.extend(self.look_up(source, name));
                    }
                }
            }
        }
        self.open.pop();
        targets
    }
}

struct Reader<'a> {
    read: Read<'a>,
    modules: Vec<Module>,
    current: usize,
    problem: Option<String>,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        &mut self.modules[self.current]
    }

    fn read_file(&mut self) {
        let file = self.module().file.clone();
        match (self.read)(&file).map(|text| syn::parse_file(&text)) {
            Some(Ok(source)) if is_test_only(&source.attrs) => {}
            Some(Ok(source)) => self.visit_file(&source),
            Some(Err(error)) => self.problem = Some(format!("cannot parse {file}: {error}")),
            None => self.problem = Some(format!("cannot read {file}")),
        }
    }

    fn define(&mut self, name: &syn::Ident) {
        let item = Target::Item(self.current);
        self.module().names.push((name.to_string(), item));
    }

    fn add_use(&mut self, mut path: Path, tree: &UseTree, is_reexport: bool) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree, is_reexport));
            }
            UseTree::Glob(_) => {
                self.module().globs.push(path.clone());
                ("*".to_owned(), None)
            }
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
        };
        path.extend(Some(last).filter(|last| last != "self"));
        self.module().imports.extend(alias.or(path.last().cloned()).map(|name| (name, path.clone())));
        if !is_reexport {
            self.module().mentions.insert(path);
        }
    }

    /// Takes each `a::b::c` among a macro's or an attribute's arguments for a path.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut path = Path::new();
        for (index, token) in tokens.iter().enumerate() {
            match (&tokens[..index], token) {
                (_, TokenTree::Group(group)) => self.scan(group.stream()),
                (
                    [.., TokenTree::Ident(_), TokenTree::Punct(a), TokenTree::Punct(b)],
                    TokenTree::Ident(name),
                ) if (a.as_char(), a.spacing(), b.as_char()) == (':', Spacing::Joint, ':') => {
                    path.push(name.to_string());
                }
                (before, TokenTree::Ident(name)) => {
                    self.module().mentions.insert(std::mem::take(&mut path));
                    let text =
                        |back| before.iter().nth_back(back).map(|it| it.to_string()).unwrap_or_default();
                    match text(0).as_str() {
                        "struct" | "enum" | "trait" | "type" | "const" | "static" | "fn" => self.define(name),
                        // A field or a method, unless the dot ends a range.
                        "." if text(1) != "." => {}
                        _ => path.push(name.to_string()),
                    }
                }
                _ => {}
            }
        }
        self.module().mentions.insert(path);
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Union(it) => (&it.attrs, Some(&it.ident)),
            Item::Impl(it) => (&it.attrs, None),
            Item::Mod(it) => (&it.attrs, None),
            Item::Use(it) => (&it.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if is_test_only(attributes) {
            return;
        }
        if let Some(name) = name {
            self.define(name);
            if attributes.iter().any(|attribute| attribute.path().is_ident("macro_export")) {
                let root = self.module().root;
                self.modules[root].names.push((name.to_string(), Target::Item(self.current)));
            }
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_test_only(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let parent = self.current;
        let outer = &self.modules[parent];
        let mut folder = format!("{}{}/", outer.folder, item.ident);
        let file = if item.content.is_some() {
            outer.file.clone()
        } else if let Some(path) = item.attrs.iter().find_map(path_attribute) {
            let file = format!("{}{path}", folder_of(&outer.file));
            folder = folder_of(&file).to_owned();
            file
        } else {
            let flat = format!("{}{}.rs", outer.folder, item.ident);
            if (self.read)(&flat).is_some() { flat } else { format!("{folder}mod.rs") }
        };
        let module = Module { file, folder, parent: Some(parent), root: outer.root, ..Module::default() };
        self.current = self.modules.len();
        self.modules.push(module);
        self.modules[parent].names.push((item.ident.to_string(), Target::Module(self.current)));
        match &item.content {
            Some((_, items)) => items.iter().for_each(|item| self.visit_item(item)),
            None => self.read_file(),
        }
        self.current = parent;
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(Path::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.module().mentions.insert(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.scan(list.tokens.clone());
    }
}

/// `#[cfg(test)]`, or `#[cfg(all(test, ...))]`.
fn is_test_only(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    let mut conditions = lists.filter(|list| list.path.is_ident("cfg")).map(|list| list.tokens.to_string());
    conditions.any(|text| text == "test" || text.replace(' ', "").starts_with("all(test,"))
}

fn path_attribute(attribute: &Attribute) -> Option<String> {
    let Meta::NameValue(pair) = &attribute.meta else { return None };
    let Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) = &pair.value else { return None };
    pair.path.is_ident("path").then(|| text.value())
}

fn folder_of(file: &str) -> &str {
    file.trim_end_matches(|c| c != '/')
}
