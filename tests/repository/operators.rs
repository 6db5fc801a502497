//! Each built-in operator's Rust struct has the types that its schema calls for.
//!
//! The C header cannot show this: there an input and an output are both `opdock_tensor`. A written argument typed as a
//! plain `Tensor` would let safe code pass an input for it.

use crate::support::root;
use std::fs::read_to_string;

/// The field for an argument such as `out tensor? y aliases x`.
fn field_for(argument: &str) -> String {
    let words = Vec::from_iter(argument.split_whitespace().filter(|&word| word != "host"));
    let is_written = ["out", "inout", "new"].contains(&words[0]);
    let [schema_type, name, ..] = words[usize::from(is_written)..] else { panic!("{argument}") };
    let rust_type = match (schema_type.trim_end_matches('?'), is_written) {
        ("tensor", false) => "&'a Tensor",
        ("tensor", true) => "&'a Output",
        ("tensor[]", false) => "&'a TensorList<'a>",
        ("tensor[]", true) => "&'a OutputList<'a>",
        ("i64[]", _) => "&'a IntegerList<'a>",
        ("f64[]", _) => "&'a FloatList<'a>",
        ("scalar", _) => "&'a opdock_scalar",
        ("group", _) => "&'a opdock_group",
        ("program", _) => "&'a Program",
        (number, _) => number,
    };
    if schema_type.ends_with('?') || words[0] == "new" {
        format!("pub {name}: Option<{rust_type}>,")
    } else {
        format!("pub {name}: {rust_type},")
    }
}

#[test]
fn each_field_has_the_type_that_its_schema_calls_for() {
    let mut checked = 0;
    for file in root().join("adapters/sdk/src/ops").read_dir().unwrap() {
        let text = read_to_string(file.unwrap().path()).unwrap();
        for call in text.split("\noperator!(").skip(1) {
            let struct_name = call.split(',').nth(1).unwrap().trim();
            let schema = call.split('"').nth(3).unwrap().replace('\\', "");
            let (_, body) = text.split_once(&format!("pub struct {struct_name}<'a> {{")).unwrap();
            let lines = body.lines().take_while(|&line| line != "}").map(str::trim);
            let fields = Vec::from_iter(lines.filter(|line| line.starts_with("pub ")));
            assert_eq!(fields[1..], Vec::from_iter(schema.split([',', ';']).map(field_for)), "{struct_name}");
            checked += 1;
        }
    }
    assert_eq!(checked, read_to_string(root().join("include/opdock_adapter.h")).unwrap().matches("_args;").count());
}

#[test]
fn the_header_says_how_many_operands_each_opcode_has() {
    let header = read_to_string(root().join("include/opdock_adapter.h")).unwrap();
    let (_, table) = header.split_once("how many operands there are:").unwrap();
    let rows = Vec::from_iter(table.split("// - ").skip(1).take(3));
    for opcode in opdock_sdk::program::Opcode::ALL {
        let name = format!("`{}`", opcode.name().to_uppercase());
        let count = rows.iter().find(|row| row.contains(&name)).map_or("One", |row| row.split(':').next().unwrap());
        assert_eq!(count, ["None", "One", "Two", "Three"][opcode.arity()], "{name}");
    }
}
