//! Rebuilding expressions and statements with parts replaced.

use rustc_hash::FxHashMap;

use crate::{
    Axis, Block, Buffer, Checked, CheckedIndex, Constraints, Expr, ExprKind, If, Index, Let, Loop, Prefetch, Region,
    Span, Stmt, Store, Var,
};

impl Expr {
    /// This node with other operands. A branch that its new condition rules out is never mapped.
    pub fn map_operands(&self, map: &mut impl FnMut(&Expr) -> Expr) -> Expr {
        match self.kind() {
            ExprKind::Const(_) | ExprKind::Index(_) | ExprKind::Cond(_) | ExprKind::Local(_) | ExprKind::Load(..) => {
                self.clone()
            }
            ExprKind::Unary(op, operand) => map(operand).apply_unary(*op),
            ExprKind::Binary(op, [a, b]) => map(a).apply_binary(*op, &map(b)),
            ExprKind::Compare(op, [a, b]) => map(a).compare(*op, &map(b)),
            ExprKind::MulAdd([a, b, c]) => map(a).mul_add(map(b), map(c)),
            ExprKind::Cast(operand) => map(operand).cast(self.dtype()),
            ExprKind::Bitcast(operand) => map(operand).bitcast(self.dtype()),
            ExprKind::Select([cond, then, otherwise]) | ExprKind::IfThenElse([cond, then, otherwise]) => {
                let cond = map(cond);
                match (cond.as_const(), self.kind()) {
                    (Some(holds), _) => map(if holds.is_true() { then } else { otherwise }),
                    (None, ExprKind::Select(_)) => Expr::select(cond, map(then), map(otherwise)),
                    (None, _) => Expr::if_then_else(cond, map(then), map(otherwise)),
                }
            }
            ExprKind::Checked(index, body) => {
                Expr::new_checked(CheckedIndex { value: map(&index.value), ..index.clone() }, map(body))
            }
            ExprKind::Sum(var, extent, term) => Expr::inline_sum(var.clone(), extent.clone(), map(term)),
        }
    }

    /// Rebuilds in post-order. `transform` receives each distinct node once, with its operands already rebuilt.
    pub fn rewrite(&self, transform: &mut impl FnMut(Expr) -> Expr) -> Expr {
        fn rewrite_node(
            expr: &Expr,
            cache: &mut FxHashMap<Expr, Expr>,
            transform: &mut impl FnMut(Expr) -> Expr,
        ) -> Expr {
            if let Some(known) = cache.get(expr) {
                return known.clone();
            }
            let mut rebuilt_operands = Vec::new();
            let rebuilt = expr.map_operands(&mut |operand| {
                rebuilt_operands.push(rewrite_node(operand, cache, transform));
                rebuilt_operands[rebuilt_operands.len() - 1].clone()
            });
            // A node that folded to one of its operands has already been transformed.
            let is_operand = rebuilt_operands.iter().any(|operand| operand.get_address() == rebuilt.get_address());
            let result = if is_operand { rebuilt } else { transform(rebuilt) };
            cache.insert(expr.clone(), result.clone());
            result
        }
        rewrite_node(self, &mut FxHashMap::default(), transform)
    }

    /// Rebuilds from the root down. Where `replacement` gives a node, the walk does not enter it.
    pub fn replace_nodes(&self, replacement: &mut NodeReplacer) -> Expr {
        ReplacementPass { cache: FxHashMap::default(), replacement }.rebuild_expr(self)
    }

    /// Replaces the reads for which `replacement` gives a value.
    pub fn map_loads(&self, replacement: &mut impl FnMut(&Buffer, &[Index]) -> Option<Expr>) -> Expr {
        self.replace_nodes(&mut |node| node.as_load().and_then(|(buffer, indices)| replacement(buffer, indices)))
    }

    /// Maps every index, those in conditions included.
    pub fn map_indices(&self, map: &mut impl FnMut(&Index) -> Index) -> Expr {
        fn map_node_indices(
            expr: &Expr,
            cache: &mut FxHashMap<Expr, Expr>,
            map: &mut impl FnMut(&Index) -> Index,
        ) -> Expr {
            if let Some(known) = cache.get(expr) {
                return known.clone();
            }
            let result = match expr.kind() {
                ExprKind::Index(index) => map(index).into(),
                ExprKind::Cond(cond) => cond.map_indices(map).into(),
                ExprKind::Load(buffer, indices) => buffer.at(indices.iter().map(&mut *map)),
                ExprKind::Checked(index, body) => {
                    let (value, extent) = (map_node_indices(&index.value, cache, map), map(&index.extent));
                    Expr::new_checked(
                        CheckedIndex { value, extent, ..index.clone() },
                        map_node_indices(body, cache, map),
                    )
                }
                ExprKind::Sum(var, extent, term) => {
                    Expr::inline_sum(var.clone(), map(extent), map_node_indices(term, cache, map))
                }
                _ => expr.map_operands(&mut |operand| map_node_indices(operand, cache, map)),
            };
            cache.insert(expr.clone(), result.clone());
            result
        }
        map_node_indices(self, &mut FxHashMap::default(), map)
    }

    /// Replaces variables simultaneously.
    pub fn substitute(&self, value: &impl Fn(&Var) -> Option<Index>) -> Expr {
        self.map_indices(&mut |index| index.substitute(value))
    }

    pub fn replace_var(&self, var: &Var, value: &Index) -> Expr {
        self.map_indices(&mut |index| index.replace_var(var, value))
    }

    /// A copy whose checked indices and sums have new variables, so that it can stand beside or inside the original.
    pub fn with_renamed_binders(&self) -> Expr {
        let mut has_binder = false;
        self.walk(&mut |node| has_binder |= node.as_binder().is_some());
        if !has_binder {
            return self.clone();
        }
        self.rewrite(&mut |node| match node.kind() {
            ExprKind::Checked(index, body) => {
                let var = index.var.duplicate();
                let body = body.replace_var(&index.var, &(&var).into());
                Expr::new_checked(CheckedIndex { var, ..index.clone() }, body)
            }
            ExprKind::Sum(var, extent, term) => {
                let renamed_var = var.duplicate();
                let term = term.replace_var(var, &(&renamed_var).into());
                Expr::inline_sum(renamed_var, extent.clone(), term)
            }
            _ => node,
        })
    }

    /// An expression with the same value wherever `constraints` hold.
    pub fn simplify(&self, constraints: &Constraints) -> Expr {
        self.replace_nodes(&mut |node| match node.kind() {
            ExprKind::Index(index) => Some(constraints.simplify_index(index).into()),
            ExprKind::Cond(cond) => Some(constraints.simplify_cond(cond).into()),
            ExprKind::Load(buffer, indices) => {
                Some(buffer.at(indices.iter().map(|index| constraints.simplify_index(index))))
            }
            ExprKind::Checked(index, body) => {
                let (value, extent) = (index.value.simplify(constraints), constraints.simplify_index(&index.extent));
                Some(match value.as_index().filter(|known| constraints.can_prove(&known.is_in_range(&extent))) {
                    Some(known) => body.replace_var(&index.var, &known).simplify(constraints),
                    None => {
                        let body = body.simplify(&constraints.with_bound_var(&index.var, &extent));
                        Expr::new_checked(CheckedIndex { value, extent, ..index.clone() }, body)
                    }
                })
            }
            ExprKind::Sum(var, extent, term) => {
                let term = term.simplify(&constraints.with_bound_var(var, extent));
                Some(Expr::inline_sum(var.clone(), constraints.simplify_index(extent), term))
            }
            _ => None,
        })
    }
}

pub type NodeReplacer<'a> = dyn FnMut(&Expr) -> Option<Expr> + 'a;

struct ReplacementPass<'a, 'b> {
    cache: FxHashMap<Expr, Expr>,
    replacement: &'a mut NodeReplacer<'b>,
}

impl ReplacementPass<'_, '_> {
    fn rebuild_expr(&mut self, expr: &Expr) -> Expr {
        if let Some(known) = self.cache.get(expr) {
            return known.clone();
        }
        let result =
            (self.replacement)(expr).unwrap_or_else(|| expr.map_operands(&mut |operand| self.rebuild_expr(operand)));
        self.cache.insert(expr.clone(), result.clone());
        result
    }
}

impl Stmt {
    /// This statement with each of its lists of statements mapped.
    pub fn map_bodies(&self, map: &mut impl FnMut(&[Stmt]) -> Vec<Stmt>) -> Stmt {
        match self {
            Stmt::Loop(inner) => Loop { body: map(&inner.body), ..Loop::clone(inner) }.into(),
            Stmt::Block(inner) => {
                Block { init: map(&inner.init), body: map(&inner.body), ..Block::clone(inner) }.into()
            }
            Stmt::If(inner) => {
                If { cond: inner.cond.clone(), then: map(&inner.then), otherwise: map(&inner.otherwise) }.into()
            }
            Stmt::Let(inner) => {
                Let { local: inner.local.clone(), value: inner.value.clone(), body: map(&inner.body) }.into()
            }
            Stmt::Checked(inner) => Checked { index: inner.index.clone(), body: map(&inner.body) }.into(),
            Stmt::Store(_) | Stmt::Prefetch(_) | Stmt::Call(_) => self.clone(),
        }
    }

    /// Maps every expression, at all depths.
    pub fn map_exprs(&self, map: &mut impl FnMut(&Expr) -> Expr) -> Stmt {
        let mapped: Stmt = match self {
            Stmt::Store(inner) => Store { value: map(&inner.value), ..Store::clone(inner) }.into(),
            Stmt::If(inner) => If { cond: map(&inner.cond), ..If::clone(inner) }.into(),
            Stmt::Let(inner) => Let { value: map(&inner.value), ..Let::clone(inner) }.into(),
            Stmt::Checked(inner) => Checked {
                index: CheckedIndex { value: map(&inner.index.value), ..inner.index.clone() },
                body: inner.body.clone(),
            }
            .into(),
            Stmt::Call(inner) => inner.map_values(&mut *map).into(),
            Stmt::Loop(_) | Stmt::Block(_) | Stmt::Prefetch(_) => self.clone(),
        };
        mapped.map_bodies(&mut |body| body.iter().map(|stmt| stmt.map_exprs(map)).collect())
    }

    /// Maps every index, at all depths.
    pub fn map_indices(&self, map: &mut impl FnMut(&Index) -> Index) -> Stmt {
        let mapped: Stmt = match self {
            Stmt::Loop(inner) => Loop { extent: map(&inner.extent), ..Loop::clone(inner) }.into(),
            Stmt::Block(inner) => {
                let mut map_axis =
                    |inner: &Axis| Axis { extent: map(&inner.extent), binding: map(&inner.binding), ..inner.clone() };
                let axes = inner.axes.iter().map(&mut map_axis).collect();
                let [reads, writes] = [&inner.reads, &inner.writes]
                    .map(|declared| Some(declared.as_ref()?.iter().map(|region| region.map_indices(map)).collect()));
                Block { axes, reads, writes, predicate: inner.predicate.map_indices(map), ..Block::clone(inner) }.into()
            }
            Stmt::Store(inner) => {
                let indices = inner.indices.iter().map(&mut *map).collect();
                Store { buffer: inner.buffer.clone(), indices, value: inner.value.map_indices(map) }.into()
            }
            Stmt::If(inner) => If { cond: inner.cond.map_indices(map), ..If::clone(inner) }.into(),
            Stmt::Let(inner) => Let { value: inner.value.map_indices(map), ..Let::clone(inner) }.into(),
            Stmt::Checked(inner) => {
                let (value, extent) = (inner.index.value.map_indices(map), map(&inner.index.extent));
                Checked { index: CheckedIndex { value, extent, ..inner.index.clone() }, body: inner.body.clone() }
                    .into()
            }
            Stmt::Call(inner) => inner.map_values(|value| value.map_indices(map)).into(),
            Stmt::Prefetch(inner) => Prefetch { buffer: inner.buffer.clone(), offset: map(&inner.offset) }.into(),
        };
        mapped.map_bodies(&mut |body| body.iter().map(|stmt| stmt.map_indices(map)).collect())
    }

    /// Simultaneously replaces variables that are bound outside this statement.
    pub fn substitute(&self, value: &impl Fn(&Var) -> Option<Index>) -> Stmt {
        self.map_indices(&mut |index| index.substitute(value))
    }
}

impl Region {
    pub fn map_indices(&self, map: &mut impl FnMut(&Index) -> Index) -> Region {
        let spans = self.spans.iter().map(|span| Span { min: map(&span.min), extent: map(&span.extent) }).collect();
        Region { buffer: self.buffer.clone(), spans }
    }
}
