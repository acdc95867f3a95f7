//! The methods that a trace can name, for all that call them by name.

/// Invokes a macro with the given tokens, followed by a line for each step: its parameters, and its call on `$s`.
///
/// The caller imports the parameters' types.
#[doc(hidden)]
#[macro_export]
macro_rules! with_steps {
    ($s:ident, $table:ident! { $($head:tt)* }) => {
        $table! {
            $($head)*
            root_block() => $s.root_block();
            all_blocks() => $s.all_blocks();
            all_loops() => $s.all_loops();
            get_block(name: String) => $s.get_block(&name)?;
            get_loops(block: BlockId) => $s.get_loops(&block)?;
            split(var: Var, factors: Vec<Option<Index>>) => $s.split(&var, &factors)?;
            fuse(vars: Vec<Var>) => $s.fuse(&vars)?;
            flatten_loops(vars: Vec<Var>) => $s.flatten_loops(&vars)?;
            reorder(vars: Vec<Var>) => $s.reorder(&vars)?;
            merge(vars: Vec<Var>) => $s.merge(&vars)?;
            add_unit_loop(target: Handle) => $s.add_unit_loop(target)?;
            loop_partition(var: Var, factors: Vec<Option<Index>>) => $s.loop_partition(&var, &factors)?;
            parallel(var: Var) => $s.parallel(&var)?;
            vectorize(var: Var) => $s.vectorize(&var)?;
            unroll(var: Var) => $s.unroll(&var)?;
            bind(var: Var, thread: Thread) => $s.bind(&var, thread)?;
            prefetch(var: Var, buffer: Buffer, offset: Index) => $s.prefetch(&var, &buffer, offset)?;
            annotate(target: Handle, key: String, value: Annotation) => $s.annotate(target, &key, value)?;
            unannotate(target: Handle, key: String) => $s.unannotate(target, &key)?;
            compute_at(block: BlockId, var: Var, unit: bool) => $s.compute_at(&block, &var, unit)?;
            reverse_compute_at(block: BlockId, var: Var, unit: bool) => $s.reverse_compute_at(&block, &var, unit)?;
            move_block(block: BlockId, var: Var, unit: bool) => $s.move_block(&block, &var, unit)?;
            simple_compute_at(block: BlockId, var: Var) => $s.simple_compute_at(&block, &var)?;
            clone_producer(block: BlockId, var: Var) => $s.clone_producer(&block, &var)?;
            compute_inline(block: BlockId) => $s.compute_inline(&block)?;
            reverse_compute_inline(block: BlockId) => $s.reverse_compute_inline(&block)?;
            cache_read(block: BlockId, index: usize, scope: Scope) => $s.cache_read(&block, index, scope)?;
            cache_write(block: BlockId, index: usize, scope: Scope) => $s.cache_write(&block, index, scope)?;
            set_scope(block: BlockId, index: usize, scope: Scope) => $s.set_scope(&block, index, scope)?;
            storage_align(block: BlockId, index: usize, axis: i64, factor: i64, offset: i64) =>
                $s.storage_align(&block, index, axis, factor, offset)?;
            transform_layout(block: BlockId, buffer: BufferIndex, map: IndexMap, pad: Option<f64>) =>
                $s.transform_layout(&block, buffer, &map, pad)?;
            rfactor(var: Var, axis: i64) => $s.rfactor(&var, axis)?;
            decompose_reduction(block: BlockId, var: Var) => $s.decompose_reduction(&block, &var)?;
            blockize(var: Var) => $s.blockize(&var)?;
            tensorize(target: Handle, intrinsic: Intrinsic) => $s.tensorize(target, &intrinsic)?;
            sample_perfect_tile(var: Var, count: usize, limit: i64, decision: Option<Vec<i64>>) =>
                $s.sample_perfect_tile(&var, count, limit, decision)?;
            sample_categorical(candidates: Vec<i64>, weights: Vec<f64>, decision: Option<usize>) =>
                $s.sample_categorical(&candidates, &weights, decision)?;
        }
    };
}
