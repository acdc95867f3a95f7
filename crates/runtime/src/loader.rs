//! Loads kernels' object files into executable memory. They have no external symbols, so no linker is needed.

use memmap2::{Mmap, MmapMut};
use object::read::elf::ElfFile64;
use object::{
    LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget, SectionKind, SymbolIndex, elf,
};
use tilery_base::Import;
use tilery_base::abi::{ALIGNMENT, ENTRY_SYMBOL, IMPORTS_SYMBOL, KernelFn, ResolvedImport};

use crate::imports::Imports;
use crate::{Error, ErrorKind, Result, os};

const PAGE_BYTES: u64 = 4096;

/// Kernels of either architecture, linked to run from any address that is a multiple of 4096.
pub struct Image {
    pub bytes: Vec<u8>,
    /// The offset of each kernel's entry point in `bytes`.
    pub entry_offsets: Vec<usize>,
    /// What each kernel calls through its context.
    pub imports: Vec<Vec<Import>>,
}

impl Image {
    pub fn link<'a>(objects: impl IntoIterator<Item = &'a [u8]>) -> Result<Image> {
        let mut bytes = Vec::new();
        let kernels =
            objects.into_iter().map(|object| append_object(object, &mut bytes)).collect::<Result<_, MalformedObject>>();
        let (entries, imports) = kernels.map_err(|MalformedObject(cause)| {
            Error::new(ErrorKind::InvalidModel, format!("cannot load a kernel's object code: {cause}"))
        })?;
        Ok(Image { bytes, entry_offsets: entries, imports })
    }
}

/// Loaded kernels.
pub(crate) struct LoadedCode {
    memory: Mmap,
    entry_offsets: Vec<usize>,
    imports: Vec<Imports>,
}

impl LoadedCode {
    pub fn load<'a>(objects: impl IntoIterator<Item = &'a [u8]>) -> Result<LoadedCode> {
        let Image { bytes, entry_offsets: entries, imports } = Image::link(objects)?;
        let imports = imports.iter().map(|list| Imports::resolve(list)).collect::<Result<_>>()?;
        let executable = MmapMut::map_anon(bytes.len()).and_then(|mut memory| {
            memory.copy_from_slice(&bytes);
            os::make_executable(memory)
        });
        let memory = executable.map_err(|cause| Error::new_failed(format!("cannot map executable memory: {cause}")))?;
        Ok(LoadedCode { memory, entry_offsets: entries, imports })
    }

    pub fn get_imports(&self, kernel: usize) -> &[ResolvedImport] {
        self.imports[kernel].get_table()
    }

    /// Valid for as long as `self` lives.
    pub fn get_entry_point(&self, kernel: usize) -> KernelFn {
        // SAFETY: the address is that of a kernel's entry symbol, which has this signature.
        unsafe { std::mem::transmute::<*const u8, KernelFn>(self.memory[self.entry_offsets[kernel]..].as_ptr()) }
    }
}

struct MalformedObject(String);

impl<T: ToString> From<T> for MalformedObject {
    fn from(cause: T) -> MalformedObject {
        MalformedObject(cause.to_string())
    }
}

/// Appends the object's code and constants to an image that may later move by whole pages.
/// Returns its entry point and its imports.
fn append_object(object: &[u8], image: &mut Vec<u8>) -> Result<(usize, Vec<Import>), MalformedObject> {
    let file = ElfFile64::<LittleEndian>::parse(object)?;
    let mut loaded_sections = Vec::new();
    for section in file.sections() {
        if matches!(section.kind(), SectionKind::Text | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString) {
            if section.align() > PAGE_BYTES || loaded_sections.len() > 64 {
                return Err("it has too many sections, or a section aligned beyond the page size".into());
            }
            let start = image.len().next_multiple_of(ALIGNMENT.max(section.align() as usize));
            image.resize(start, 0);
            image.extend_from_slice(section.data()?);
            loaded_sections.push((section, start..image.len()));
        }
    }
    let get_symbol_offset = |index: SymbolIndex| -> Result<usize, MalformedObject> {
        let symbol = file.symbol_by_index(index)?;
        let defining_section =
            loaded_sections.iter().find(|(section, _)| Some(section.index()) == symbol.section_index());
        match defining_section {
            Some((_, range)) if symbol.address() <= range.len() as u64 => Ok(range.start + symbol.address() as usize),
            _ => Err(format!("it refers to {:?}, which it does not define", symbol.name()?).into()),
        }
    };
    for (section, range) in &loaded_sections {
        for (offset, relocation) in section.relocations() {
            let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                (relocation.target(), relocation.flags())
            else {
                return Err("a relocation has no symbol".into());
            };
            let field = image[range.clone()].get_mut(offset as usize..).and_then(|rest| rest.first_chunk_mut());
            let field = field.ok_or("a relocation lies outside its section")?;
            let target = (get_symbol_offset(symbol)? as i64).wrapping_add(relocation.addend());
            let patch_offset = (range.start + offset as usize) as i64;
            *field = apply_relocation(r_type, u32::from_le_bytes(*field), patch_offset, target)?.to_le_bytes();
        }
    }
    let mut imports = Vec::new();
    if let Some(symbol) = file.symbol_by_name(IMPORTS_SYMBOL) {
        let list = image[get_symbol_offset(symbol.index())?..].get(..symbol.size() as usize);
        imports = Import::decode_list(str::from_utf8(list.ok_or("its import list is truncated")?)?);
    }
    Ok((get_symbol_offset(file.symbol_by_name(ENTRY_SYMBOL).ok_or("it has no entry point")?.index())?, imports))
}

/// Patches `word`, at `patch_offset`, to refer to `target`. The two architectures' relocation types do not overlap.
fn apply_relocation(
    kind: elf::RelocationType,
    word: u32,
    patch_offset: i64,
    target: i64,
) -> Result<u32, MalformedObject> {
    let encode_signed = |value: i64, bits: u32| {
        let fits = (-1 << (bits - 1)..1 << (bits - 1)).contains(&value);
        fits.then_some(value as u32 & u32::MAX >> (32 - bits)).ok_or("a relocation is out of range")
    };
    let with_field = |value: u32, shift: u32, bits: u32| word & !(((1 << bits) - 1) << shift) | value << shift;
    let split_immediate = |value: u32| with_field(value >> 2, 5, 19) & !(3 << 29) | (value & 3) << 29;
    let page_offset = |scale: u32| with_field((target as u32 & 0xfff) >> scale, 10, 12);
    let distance = target.wrapping_sub(patch_offset);
    Ok(match kind {
        elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_AARCH64_PREL32 => encode_signed(distance, 32)?,
        elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26 => with_field(encode_signed(distance >> 2, 26)?, 0, 26),
        elf::R_AARCH64_LD_PREL_LO19 | elf::R_AARCH64_CONDBR19 => with_field(encode_signed(distance >> 2, 19)?, 5, 19),
        elf::R_AARCH64_ADR_PREL_LO21 => split_immediate(encode_signed(distance, 21)?),
        elf::R_AARCH64_ADR_PREL_PG_HI21 => split_immediate(encode_signed((target >> 12) - (patch_offset >> 12), 21)?),
        elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => page_offset(0),
        elf::R_AARCH64_LDST16_ABS_LO12_NC => page_offset(1),
        elf::R_AARCH64_LDST32_ABS_LO12_NC => page_offset(2),
        elf::R_AARCH64_LDST64_ABS_LO12_NC => page_offset(3),
        elf::R_AARCH64_LDST128_ABS_LO12_NC => page_offset(4),
        _ => return Err(format!("relocation {kind:?} does not belong in position-independent code").into()),
    })
}
