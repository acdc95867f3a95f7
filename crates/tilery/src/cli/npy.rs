//! NumPy's `.npy` and `.npz` files.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use npyz::{Endianness, NpyHeader, Order};
use tilery_runtime::{DType, Error, Result, Tensor, compute_byte_count, os};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub fn read_npy(path: &Path) -> Result<Tensor<'static>> {
    File::open(path)
        .and_then(|file| read_array(BufReader::new(file)))
        .map_err(|cause| Error::new_io("read", path, cause))
}

pub fn read_npz(path: &Path) -> Result<Vec<(String, Tensor<'static>)>> {
    let read = || {
        let mut archive = ZipArchive::new(BufReader::new(File::open(path)?))?;
        let count = archive.len();
        let member = |member_index| {
            let file = archive.by_index(member_index)?;
            let name = file.name()?.into_owned();
            Ok((name.strip_suffix(".npy").unwrap_or(&name).into(), read_array(file)?))
        };
        (0..count).map(member).collect::<io::Result<Vec<_>>>()
    };
    read().map_err(|cause| Error::new_io("read", path, cause))
}

pub fn write_npz(path: &Path, arrays: &[(String, &Tensor)]) -> Result<()> {
    let write = |file: &mut File| -> io::Result<()> {
        let mut archive = ZipWriter::new(BufWriter::new(file));
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        for (name, tensor) in arrays {
            archive.start_file(format!("{name}.npy"), options)?;
            write_array(&mut archive, tensor)?;
        }
        archive.finish()?.flush()
    };
    os::write_atomically(path, write).map_err(|cause| Error::new_io("write", path, cause))
}

/// NumPy's code for the type, without its byte order. It saves a bfloat16 as two raw bytes.
fn get_type_code(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::BF16 => 'V',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", dtype.byte_width())
}

fn read_array(mut reader: impl Read) -> io::Result<Tensor<'static>> {
    let header = NpyHeader::from_reader(&mut reader)?;
    let unsupported = || io::Error::other(format!("arrays of type {} are not supported", header.dtype().descr()));
    let npyz::DType::Plain(element) = header.dtype() else { return Err(unsupported()) };
    let dtype = DType::ALL.into_iter().find(|&dtype| element.to_string()[1..] == get_type_code(dtype));
    let dtype = dtype.ok_or_else(unsupported)?;
    let shape: Vec<usize> = header.shape().iter().map(|&extent| extent as usize).collect();

    // The shape in the header is not trusted for preallocating memory.
    let (len, mut data) = (compute_byte_count(dtype, &shape).map_err(io::Error::other)?, Vec::new());
    if reader.take(len as u64).read_to_end(&mut data)? < len {
        return Err(io::Error::other(format!("it ends before the last element of its shape {shape:?}")));
    }
    if element.endianness() == Endianness::Big {
        data.chunks_mut(dtype.byte_width()).for_each(<[u8]>::reverse);
    }
    let fill = |bytes: &mut [u8]| match header.order() {
        Order::C => bytes.copy_from_slice(&data),
        Order::Fortran => {
            for (row_major, element) in bytes.chunks_mut(dtype.byte_width()).enumerate() {
                let step = |(rest, index), extent: &usize| (rest / extent, index * extent + rest % extent);
                let (_, column_major) = shape.iter().rev().fold((row_major, 0), step);
                element.copy_from_slice(&data[column_major * dtype.byte_width()..][..dtype.byte_width()]);
            }
        }
    };
    Tensor::from_initializer(dtype, &shape, fill).map_err(io::Error::other)
}

fn write_array(writer: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    const PREAMBLE: &[u8] = b"\x93NUMPY\x01\x00";
    let shape: String = tensor.shape().iter().map(|extent| format!("{extent}, ")).collect();
    let header =
        format!("{{'descr': '<{}', 'fortran_order': False, 'shape': ({shape})}}", get_type_code(tensor.dtype()));
    // The header, with its length before it and a newline after it, ends on a multiple of 64 bytes.
    let width = (PREAMBLE.len() + 2 + header.len() + 1).next_multiple_of(64) - PREAMBLE.len() - 3;
    writer.write_all(PREAMBLE)?;
    writer.write_all(&(width as u16 + 1).to_le_bytes())?;
    writeln!(writer, "{header:width$}")?;
    writer.write_all(tensor.try_bytes().map_err(io::Error::other)?)
}
