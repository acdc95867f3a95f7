use tilery_ir::{Buffer, Func, Index, Stmt, Var};

use crate::Result;
use crate::error::bail;
use crate::tree::{self, Substitution, build_lookup};

/// One function that runs these in order. Parameters with the same name become one, and so do sizes.
pub fn merge_funcs(funcs: &[Func]) -> Result<Func> {
    let Some(first) = funcs.first() else { bail!(InvalidArgument, "give one or more functions to merge") };
    let mut merged =
        Func { params: Vec::new(), sizes: Vec::new(), temps: Vec::new(), body: Vec::new(), ..first.clone() };
    for func in funcs {
        let (known_sizes, known_params) = (merged.sizes.clone(), merged.params.clone());
        let mut sizes = Substitution::new();
        for size in &func.sizes {
            let same_var = known_sizes.iter().find(|known| *known == size);
            match if same_var.is_some() { same_var } else { find_by_name(size, &func.sizes, &known_sizes, Var::name)? }
            {
                Some(known) => sizes.push((size.clone(), known.into())),
                None => merged.sizes.push(size.clone()),
            }
        }
        let redeclared = |buffer: &Buffer| {
            let shape = buffer.shape().iter().map(|extent| extent.substitute(&build_lookup(&sizes))).collect();
            Buffer::with_storage(buffer.name(), buffer.dtype(), shape, buffer.scope(), buffer.alignments().to_vec())
        };
        let mut body: Vec<Stmt> = tree::duplicate_stmts(&tree::substitute_vars(&func.body, &sizes), "");
        for old in func.params.iter().chain(&func.temps) {
            let (mut new, is_param) = (redeclared(old), func.params.contains(old));
            match if is_param { find_by_name(old, &func.params, &known_params, Buffer::name)? } else { None } {
                Some(known) if known.dtype() == new.dtype() && known.shape() == new.shape() => new = known.clone(),
                Some(known) => {
                    bail!(InvalidArgument, "one function takes {known:?}, but {} takes {new:?}", func.name)
                }
                None if is_param => merged.params.push(new.clone()),
                None => merged.temps.push(new.clone()),
            }
            let renamed = |stmt: &Stmt| match stmt {
                Stmt::Call(call) => call.map_buffers(|buffer| if buffer == old { &new } else { buffer }.clone()).into(),
                _ => tree::redirect_accesses(stmt, old, &new, &<[Index]>::to_vec),
            };
            body = body.iter().map(renamed).collect();
        }
        merged.body.extend(body);
    }
    Ok(merged)
}

/// The entry of `known` with the same name as `item`, which is one of `own`.
fn find_by_name<'a, T>(item: &T, own: &[T], known: &'a [T], name: fn(&T) -> &str) -> Result<Option<&'a T>> {
    let has_same_name = |other: &&T| name(other) == name(item);
    let found = known.iter().find(has_same_name);
    if found.is_some() && own.iter().chain(known).filter(has_same_name).count() > 2 {
        bail!(
            InvalidArgument,
            "one function has several parameters or sizes named {}; give each a name of its own",
            name(item)
        );
    }
    Ok(found)
}
