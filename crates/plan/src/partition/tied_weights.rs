//! Stores tied weights once: an embedding table that a GEMM has in panels is gathered from those panels.

use rustc_hash::FxHashMap;
use tilery_ir::te::{Source, Tensor, sort_topologically};
use tilery_ir::{Buffer, Constraints, Index, Var};
use tilery_rules::cost::graph::MIN_TIED_TABLE_BYTES;
use tilery_rules::is_reduction;

use super::{find_consumers, is_stage, rewrite_stages};

/// A matrix is compared with a transposed one in square tiles of this side, two of which fill a 32 KiB cache.
const TRANSPOSE_TILE_EXTENT: usize = 64;

/// A matrix as `[panel, k.., lane]`.
struct PackedMatrix {
    panels: Tensor,
    /// The axis of the matrix that is cut into panels.
    column_axis: usize,
}

impl PackedMatrix {
    /// The matrix that `panels` provably holds unchanged, and how.
    fn from_stage(panels: &Tensor) -> Option<(Tensor, PackedMatrix)> {
        let [(source, _)] = panels.as_compute().filter(|_| panels.rank() >= 3)?.body.collect_loads()[..] else {
            return None;
        };
        let matrix = Some(Tensor::from_buffer(source)).filter(|matrix| get_large_matrix_data(matrix).is_some())?;
        let (axes, mut constraints) = ([Var::new("i"), Var::new("j")], Constraints::default());
        axes.iter().zip(matrix.shape()).for_each(|(axis, extent)| constraints.bind_var(axis, extent));
        let holds_matrix = |packed: &PackedMatrix| {
            let indices = packed.map_indices(&axes.each_ref().map(Index::from));
            indices.iter().zip(panels.shape()).all(|(index, extent)| constraints.can_prove(&index.is_in_range(extent)))
                && panels
                    .inline_element(&indices)
                    .is_some_and(|element| element.simplify(&constraints) == matrix.at(&axes))
        };
        let candidates = [0, 1].map(|column_axis| PackedMatrix { panels: panels.clone(), column_axis });
        let packed = candidates.into_iter().find(holds_matrix)?;
        Some((matrix, packed))
    }

    fn map_indices(&self, matrix_indices: &[Index]) -> Vec<Index> {
        let [_, k_extents @ .., width] = self.panels.shape() else { unreachable!("panels have at least three axes") };
        let (column, k) = (&matrix_indices[self.column_axis], &matrix_indices[1 - self.column_axis]);
        [vec![column / width], k.unflatten(k_extents), vec![column % width]].concat()
    }
}

pub fn load_tables_from_panels(roots: &[Tensor]) -> Vec<Tensor> {
    let tensors = sort_topologically(roots, |_| false);
    let consumers = find_consumers(&tensors, roots);
    let is_weight = |x: &&Tensor| x.is_constant() && consumers[*x].iter().any(|consumer| !consumer.is_constant());
    // A reduction would load the panels of a GEMM too slowly.
    let is_table = |x: &&Tensor| get_large_matrix_data(x).is_some() && !consumers[*x].iter().any(is_reduction);
    let tables: Vec<&Tensor> = tensors.iter().filter(is_weight).filter(is_table).collect();
    let mut packed_tables: FxHashMap<Tensor, PackedMatrix> = FxHashMap::default();
    for stage in tensors.iter().filter(|x| !tables.is_empty() && is_stage(x)).filter(is_weight) {
        let Some((matrix, PackedMatrix { panels, column_axis })) = PackedMatrix::from_stage(stage) else { continue };
        for table in &tables {
            // Some exporters write the table a second time, transposed or not.
            let column_axis = match is_same_matrix(table, &matrix) {
                true => column_axis,
                false if is_transpose(table, &matrix) => 1 - column_axis,
                false => continue,
            };
            packed_tables.insert((*table).clone(), PackedMatrix { panels: panels.clone(), column_axis });
        }
    }
    if packed_tables.is_empty() {
        return roots.to_vec();
    }
    let mut load_panels = |table: &Buffer, indices: &[Index]| {
        packed_tables.get(&Tensor::from_buffer(table)).map(|packed| packed.panels.at(packed.map_indices(indices)))
    };
    rewrite_stages(roots, |stage, _| match stage.as_compute() {
        Some(_) if !stage.is_constant() => stage.map_exprs(&mut |expr| expr.map_loads(&mut load_panels)),
        _ => stage,
    })
}

fn get_large_matrix_data(matrix: &Tensor) -> Option<&[u8]> {
    let Source::Constant(data) = matrix.source() else { return None };
    (matrix.rank() == 2 && data.len() >= MIN_TIED_TABLE_BYTES).then_some(data)
}

fn is_same_matrix(a: &Tensor, b: &Tensor) -> bool {
    a == b || a.dtype() == b.dtype() && a.shape() == b.shape() && get_large_matrix_data(a) == get_large_matrix_data(b)
}

/// Whether `a` has the bits of the transpose of `b`, in elements of four bytes.
fn is_transpose(a: &Tensor, b: &Tensor) -> bool {
    let (Some(a_data), Some(b_data)) = (get_large_matrix_data(a), get_large_matrix_data(b)) else { return false };
    let [row_count, column_count] = [0, 1].map(|axis| a.shape()[axis].constant_term() as usize);
    let (a_data, b_data) = (a_data.as_chunks::<4>().0, b_data.as_chunks::<4>().0);
    let list_tiles = |extent: usize| {
        (0..extent).step_by(TRANSPOSE_TILE_EXTENT).map(move |i| i..extent.min(i + TRANSPOSE_TILE_EXTENT))
    };
    let has_transposed_shape = a.shape().iter().eq(b.shape().iter().rev());
    a.dtype() == b.dtype()
        && a.dtype().byte_width() == 4
        && has_transposed_shape
        && list_tiles(row_count).all(|rows| {
            list_tiles(column_count).all(|columns| {
                rows.clone().all(|i| columns.clone().all(|j| a_data[i * column_count + j] == b_data[j * row_count + i]))
            })
        })
}
