use tilery_base::{DType, Scalar};

use super::collect_tensor;
use crate::{Result, Tensor};

pub fn compute_determinants(x: &Tensor) -> Result<Tensor<'static>> {
    let (batch, matrix) = x.shape().split_at(x.shape().len() - 2);
    let order = matrix[0];
    let compute_for_matrix = |matrix_index: usize| {
        let row = |row: usize| {
            (0..order).map(|column| x.get_element((matrix_index * order + row) * order + column).to_f64()).collect()
        };
        Scalar::from_f64(DType::F64, compute_determinant((0..order).map(row).collect()))
    };
    collect_tensor(DType::F64, batch, (0..batch.iter().product()).map(compute_for_matrix))
}

/// Gaussian elimination with partial pivoting.
fn compute_determinant(mut rows: Vec<Vec<f64>>) -> f64 {
    let mut product = 1.0;
    for column in (0..rows.len()).rev() {
        let pivot_index =
            (0..=column).max_by(|&a, &b| rows[a][column].abs().total_cmp(&rows[b][column].abs())).unwrap_or(column);
        let pivot_row = rows.swap_remove(pivot_index);
        product *= if pivot_index == column { pivot_row[column] } else { -pivot_row[column] };
        for row in rows.iter_mut().filter(|row| row[column] != 0.0) {
            let factor = row[column] / pivot_row[column];
            row.iter_mut().zip(&pivot_row[..column]).for_each(|(entry, pivot_entry)| *entry -= factor * pivot_entry);
        }
    }
    product
}
