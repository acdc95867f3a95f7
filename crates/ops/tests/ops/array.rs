//! Arrays for the reference implementations.

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<i64>,
    pub elements: Vec<f64>,
}

/// All indices of `shape`, in row-major order.
pub fn enumerate_indices(shape: &[i64]) -> Vec<Vec<i64>> {
    let extend = |prefixes: Vec<Vec<i64>>, &extent: &i64| {
        prefixes.iter().flat_map(|prefix| (0..extent).map(move |index| [&prefix[..], &[index]].concat())).collect()
    };
    shape.iter().fold(vec![Vec::new()], extend)
}

pub fn replace_axis(indices: &[i64], axis: usize, index: i64) -> Vec<i64> {
    [&indices[..axis], &[index], &indices[axis + 1..]].concat()
}

impl Array {
    pub fn new(shape: &[i64], elements: &[f64]) -> Array {
        Array { shape: shape.to_vec(), elements: elements.to_vec() }
    }

    pub fn from_fn(shape: &[i64], mut element: impl FnMut(&[i64]) -> f64) -> Array {
        Array {
            shape: shape.to_vec(),
            elements: enumerate_indices(shape).iter().map(|indices| element(indices)).collect(),
        }
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Array {
        Array::from_fn(&self.shape, |indices| function(self.get_element(indices)))
    }

    fn compute_offset(&self, indices: &[i64]) -> Option<usize> {
        assert_eq!(indices.len(), self.shape.len());
        let step =
            |offset, (index, extent): (&i64, &i64)| (0..*extent).contains(index).then_some(offset * extent + index);
        indices.iter().zip(&self.shape).try_fold(0, step).map(|offset| offset as usize)
    }

    pub fn get(&self, indices: &[i64]) -> Option<f64> {
        Some(self.elements[self.compute_offset(indices)?])
    }

    pub fn get_element(&self, indices: &[i64]) -> f64 {
        self.get(indices).unwrap()
    }

    pub fn get_mut(&mut self, indices: &[i64]) -> Option<&mut f64> {
        let offset = self.compute_offset(indices)?;
        Some(&mut self.elements[offset])
    }

    /// The elements along `axis` through `indices`.
    pub fn get_axis_slice(&self, indices: &[i64], axis: usize) -> Vec<f64> {
        (0..self.shape[axis]).map(|index| self.get_element(&replace_axis(indices, axis, index))).collect()
    }

    /// The channels, on axis 1, moved last.
    pub fn to_channels_last(&self) -> Array {
        let last = self.shape.len() - 1;
        let shape = [&self.shape[..1], &self.shape[2..], &self.shape[1..2]].concat();
        Array::from_fn(&shape, |indices| {
            self.get_element(&[&indices[..1], &indices[last..], &indices[1..last]].concat())
        })
    }

    /// The channels in blocks, with zeros after the last one.
    pub fn to_blocked(&self, block: i64) -> Array {
        let last = self.shape.len();
        let shape = [&replace_axis(&self.shape, 1, (self.shape[1] + block - 1) / block)[..], &[block]].concat();
        Array::from_fn(&shape, |indices| {
            self.get(&replace_axis(&indices[..last], 1, indices[1] * block + indices[last])).unwrap_or(0.0)
        })
    }
}
