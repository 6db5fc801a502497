//! The macros that a program's source uses, expanded from `prelude.h.in`.
//!
//! There, the lines after `@EACH F32 F64` are repeated with each of those names in place of `$`, up to the next `@`.

use opdock_sdk::c_text;
use std::ffi::{CStr, CString};
use std::sync::LazyLock;

pub fn prelude() -> &'static CStr {
    static PRELUDE: LazyLock<CString> = LazyLock::new(|| c_text(&replaceable(&expand(include_str!("prelude.h.in")))));
    &PRELUDE
}

fn expand(template: &str) -> String {
    let mut blocks = template.split("\n@");
    let mut text = format!("{}\n", blocks.next().unwrap_or_default());
    for block in blocks {
        let (directive, lines) = block.split_once('\n').unwrap_or((block, ""));
        match directive.strip_prefix("EACH ") {
            Some(names) => text.extend(names.split(' ').map(|name| lines.replace('$', name) + "\n")),
            None => text += &format!("{lines}\n"),
        }
    }
    text
}

/// Puts each definition under `#ifndef`.
fn replaceable(text: &str) -> String {
    let mut guarded = String::new();
    let mut is_in_definition = false;
    for line in text.lines() {
        if let Some(name) = line.strip_prefix("#define ").and_then(|rest| rest.split(['(', ' ']).next()) {
            guarded += &format!("#ifndef {name}\n");
            is_in_definition = true;
        }
        guarded += &format!("{line}\n");
        if is_in_definition && !line.ends_with('\\') {
            guarded += "#endif\n";
            is_in_definition = false;
        }
    }
    guarded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_repeat_and_every_macro_can_be_replaced() {
        let text = replaceable(&expand("top\n@EACH A B\n#define F_$(x) \\\n  $\n@END\nend"));
        assert_eq!(
            text,
            "top\n#ifndef F_A\n#define F_A(x) \\\n  A\n#endif\n#ifndef F_B\n#define F_B(x) \\\n  B\n#endif\nend\n"
        );
    }
}
