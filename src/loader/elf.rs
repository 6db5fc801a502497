//! The one fault of a shared object that `dlopen` does not report: it maps a truncated file, and dies of SIGBUS.

use libc::{Elf64_Ehdr, Elf64_Phdr};
use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Whether a segment ends past the end of the file. Anything that is not 64-bit ELF is left for `dlopen` to refuse.
pub fn is_cut_short(path: &Path) -> std::io::Result<bool> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let field = |base: u64, offset: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, base.checked_add(offset as u64)?).ok().map(|()| u64::from_le_bytes(bytes))
    };
    if field(0, 0).is_none_or(|start| !start.to_le_bytes().starts_with(b"\x7fELF\x02\x01")) {
        return Ok(false);
    }
    let (Some(table), Some(count)) =
        (field(0, offset_of!(Elf64_Ehdr, e_phoff)), field(0, offset_of!(Elf64_Ehdr, e_phnum)))
    else {
        return Ok(true);
    };
    let segment_end = |index: u16| {
        let entry = table.checked_add(u64::from(index) * size_of::<Elf64_Phdr>() as u64)?;
        field(entry, offset_of!(Elf64_Phdr, p_offset))?.checked_add(field(entry, offset_of!(Elf64_Phdr, p_filesz))?)
    };
    Ok((0..count as u16).any(|index| segment_end(index).is_none_or(|end| end > length)))
}
