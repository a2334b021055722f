//! Reads what an ELF file says about itself, without running it.

use std::fs::File;
use std::path::Path;

use elf::endian::NativeEndian;
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;
use elf::{ElfStream, abi};

/// A program or a shared library.
pub struct Binary(ElfStream<NativeEndian, File>);

impl Binary {
    /// `None` for a script, or anything else that is not a readable ELF file.
    pub fn open(path: &Path) -> Option<Self> {
        // Opening a named pipe would block.
        let file = path.is_file().then(|| crate::open(path))?.ok()?;
        ElfStream::open_stream(file).ok().map(Self)
    }

    /// Whether it runs without the dynamic loader. The loader itself has a `SONAME`.
    pub fn is_static(&mut self) -> bool {
        let names_a_loader = self.0.segments().iter().any(|part| part.p_type == abi::PT_INTERP);
        let mut entries = self.0.dynamic().ok().flatten().into_iter().flatten();
        !names_a_loader && !entries.any(|entry| entry.d_tag == abi::DT_SONAME)
    }

    /// Whether it holds `name` itself, as far as its symbols tell.
    pub fn defines(&mut self, name: &str) -> bool {
        self.exports(name) || has(self.0.symbol_table().ok().flatten(), name, Symbol::Defined)
    }

    /// Whether it offers `name` to the dynamic loader.
    pub fn exports(&mut self, name: &str) -> bool {
        has(self.0.dynamic_symbol_table().ok().flatten(), name, Symbol::Defined)
    }

    /// Whether it asks the dynamic loader for `name`.
    pub fn imports(&mut self, name: &str) -> bool {
        has(self.0.dynamic_symbol_table().ok().flatten(), name, Symbol::Undefined)
    }

    /// The libraries that it needs. `None` unless it is dynamic and 64-bit.
    pub fn needs(mut self) -> Option<Vec<String>> {
        (self.0.ehdr.class == elf::file::Class::ELF64).then_some(())?;
        let needed = self.0.dynamic().ok()??.iter().filter(|entry| entry.d_tag == abi::DT_NEEDED);
        let offsets: Vec<_> = needed.map(|entry| entry.d_val() as usize).collect();
        let (_, names) = self.0.dynamic_symbol_table().ok()??;
        offsets.into_iter().map(|offset| Some(names.get(offset).ok()?.to_owned())).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Symbol {
    Defined,
    Undefined,
}

fn has(
    tables: Option<(SymbolTable<'_, NativeEndian>, StringTable<'_>)>,
    name: &str,
    kind: Symbol,
) -> bool {
    tables.is_some_and(|(symbols, names)| {
        let mut all = symbols.iter().filter(|it| it.is_undefined() == (kind == Symbol::Undefined));
        all.any(|symbol| names.get(symbol.st_name as usize).is_ok_and(|found| found == name))
    })
}
