//! Functions that a kernel calls in shared libraries, which are opened when the kernel is loaded.

/// A function in a shared library.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Import {
    /// A path, or a file name for the system's loader to find.
    pub library: String,
    /// A C function's name, or a [`Routine`]'s.
    pub symbol: String,
}

/// An operation that the runtime implements with several calls into a vendor library. Tensors are float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine {
    /// Takes `a`, `b` and the result; whether `a`, then `b`, is transposed; the batch size of `a`, of `b` and of the
    /// result; M, N and K; and a float64 scale.
    CblasGemm,
    /// Takes the image, the weights and the result; batch, channels, filters and groups; and for each spatial axis its
    /// input extent, kernel extent, output extent, stride, dilation and two paddings.
    DnnlConvolution,
    /// Takes the input and the result, and the element counts before, along and after the axis.
    DnnlSoftmax,
}

impl Routine {
    /// No C function has such a name.
    pub fn to_symbol(self) -> &'static str {
        match self {
            Routine::CblasGemm => "cblas.gemm",
            Routine::DnnlConvolution => "dnnl.convolution",
            Routine::DnnlSoftmax => "dnnl.softmax",
        }
    }
}

impl Import {
    pub fn new(library: &str, symbol: &str) -> Import {
        Import { library: library.into(), symbol: symbol.into() }
    }

    pub fn as_routine(&self) -> Option<Routine> {
        let routines = [Routine::CblasGemm, Routine::DnnlConvolution, Routine::DnnlSoftmax];
        routines.into_iter().find(|routine| routine.to_symbol() == self.symbol)
    }

    /// The contents of [`IMPORTS_SYMBOL`](crate::abi::IMPORTS_SYMBOL): each name, and a zero byte after it.
    pub fn encode_list(imports: &[Import]) -> String {
        imports.iter().flat_map(|import| [&import.library, "\0", &import.symbol, "\0"]).collect()
    }

    pub fn decode_list(list: &str) -> Vec<Import> {
        let names: Vec<&str> = list.split_terminator('\0').collect();
        names.as_chunks().0.iter().map(|[library, symbol]| Import::new(library, symbol)).collect()
    }
}
