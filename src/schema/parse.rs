//! Parses operator schemas. `opdock_op_desc` in the header gives the grammar.

use super::argument::{Access, Argument, Sharing, Type};
use crate::ffi::c_text;
use opdock_sdk::abi::OPDOCK_MAX_ARGUMENTS;
use opdock_sdk::{Error, Result, ensure};

const MAX_SCHEMA_BYTES: usize = 8192;

#[derive(Clone, Debug)]
pub struct Schema {
    pub name: String,
    pub text: String,
    pub arguments: Vec<Argument>,
    /// How many arguments the first version had.
    pub required: usize,
}

impl Schema {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_SCHEMA_BYTES, "a schema has at most {MAX_SCHEMA_BYTES} bytes, got {}", text.len());
        Self::parse_parts(text.trim()).map_err(|error| error.context(format_args!("schema {text:?}")))
    }

    fn parse_parts(text: &str) -> Result<Self> {
        let Some((name, list)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) else {
            return Err(Error::invalid("expected NAME(ARGUMENTS)"));
        };
        let name = name.trim();
        ensure!(
            name.split("::").flat_map(|part| part.split('.')).all(is_identifier),
            "expected a name such as acme::rms_norm, got {name:?}"
        );
        let (first, later) = list.split_once(';').unwrap_or((list, ""));
        let mut arguments = parse_arguments(first)?;
        let required = arguments.len();
        for argument in parse_arguments(later)? {
            let zero_is_valid = argument.optional || argument.type_.is_number();
            ensure!(zero_is_valid, "'{}' follows ';', so it must be optional", argument.name);
            // Its slot is always 0, so an older kernel could not be told from one that makes it.
            ensure!(argument.access != Access::New, "'{}' follows ';', so it cannot be new", argument.name);
            arguments.push(argument);
        }
        let schema = Self { name: name.into(), text: text.into(), arguments, required };
        schema.check_references().map(|()| schema)
    }

    fn check_references(&self) -> Result {
        let count = self.arguments.len();
        ensure!(count <= OPDOCK_MAX_ARGUMENTS as usize, "at most {OPDOCK_MAX_ARGUMENTS} arguments, got {count}");
        ensure!(self.arguments.iter().filter(|it| it.type_ == Type::Group).count() <= 1, "at most one group");
        for (index, Argument { name, shares_with, .. }) in self.arguments.iter().enumerate() {
            ensure!(self.arguments[..index].iter().all(|it| it.name != *name), "two arguments are named '{name}'");
            for other in shares_with {
                ensure!(
                    self.arguments.iter().any(|it| it.name == *other && it.holds_tensors()),
                    "'{name}' shares memory with '{other}', which is no tensor argument"
                );
            }
        }
        Ok(())
    }

    /// Whether `other` is this schema, or an earlier version of it.
    pub fn covers(&self, other: &Schema) -> bool {
        self.required == other.required && self.arguments.starts_with(&other.arguments)
    }
}

fn is_identifier(word: &str) -> bool {
    word.starts_with(|first: char| !first.is_ascii_digit())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn parse_arguments(list: &str) -> Result<Vec<Argument>> {
    if list.trim().is_empty() {
        return Ok(Vec::new());
    }
    let parse = |text: &str| parse_argument(text).map_err(|error| error.context(format_args!("{:?}", text.trim())));
    list.split(',').map(parse).collect()
}

fn parse_argument(text: &str) -> Result<Argument> {
    let mut words = text.split_whitespace().peekable();
    let access = match words.next_if(|word| matches!(*word, "out" | "inout" | "new")) {
        Some("out") => Access::Out,
        Some("inout") => Access::InOut,
        Some(_) => Access::New,
        None => Access::In,
    };
    let host = words.next_if_eq(&"host").is_some();
    let type_word = words.next().unwrap_or_default();
    let (type_name, optional) = type_word.strip_suffix('?').map_or((type_word, false), |name| (name, true));
    let type_ = parse_type(type_name)?;
    let name = words.next().unwrap_or_default();
    ensure!(is_identifier(name), "expected an argument name, got {name:?}");
    let sharing = match words.next() {
        None => Sharing::None,
        Some("aliases") => Sharing::SameView,
        Some("overlaps") => Sharing::Any,
        Some(word) => return Err(Error::invalid(format!("expected 'aliases' or 'overlaps', got {word:?}"))),
    };
    let mut shares_with = Vec::new();
    if sharing != Sharing::None {
        let names = Vec::from_iter(words).join(" ");
        shares_with.extend(names.split('|').map(|name| name.trim().into()));
    }
    let argument =
        Argument { name: name.into(), c_name: c_text(name), type_, access, optional, host, sharing, shares_with };

    let is_tensor = matches!(type_, Type::Tensor | Type::TensorList);
    ensure!(is_tensor || (access == Access::In && !host), "only a tensor can be out, inout, new or host");
    ensure!(access != Access::New || type_ == Type::Tensor, "a list cannot be new");
    ensure!(!optional || !type_.is_number(), "a number cannot be absent; use scalar?");
    ensure!(sharing == Sharing::None || argument.is_written(), "only an out or inout tensor can share memory");
    Ok(argument)
}

fn parse_type(word: &str) -> Result<Type> {
    const TYPES: [(&str, Type); 10] = [
        ("i64", Type::I64),
        ("f64", Type::F64),
        ("tensor", Type::Tensor),
        ("tensor[]", Type::TensorList),
        ("i64[]", Type::I64List),
        ("f64[]", Type::F64List),
        ("scalar", Type::Scalar),
        ("string", Type::String),
        ("group", Type::Group),
        ("program", Type::Program),
    ];
    let found = TYPES.iter().find(|(name, _)| *name == word).map(|&(_, type_)| type_);
    found.ok_or_else(|| Error::invalid(format!("expected a type among {:?}, got {word:?}", TYPES.map(|it| it.0))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_an_argument_is_read() {
        let text = " acme::norm.out( tensor x, tensor[] ys, inout host tensor? z overlaps x | ys; f64 eps ) ";
        let schema = Schema::parse(text).unwrap();
        assert_eq!((schema.name.as_str(), schema.required), ("acme::norm.out", 3));
        let [x, ys, z, eps] = &schema.arguments[..] else { panic!("{schema:?}") };
        assert_eq!([x.type_, ys.type_, z.type_, eps.type_], [Type::Tensor, Type::TensorList, Type::Tensor, Type::F64]);
        assert_eq!((z.access, z.host, z.optional), (Access::InOut, true, true));
        assert_eq!((x.access, x.host, x.optional), (Access::In, false, false));
        assert_eq!(
            [z.sharing_with(x), ys.sharing_with(z), z.sharing_with(z)],
            [Sharing::Any, Sharing::Any, Sharing::None]
        );
    }

    #[test]
    fn each_mistake_is_named() {
        let too_many = format!("a::b({})", Vec::from_iter((0..33).map(|it| format!("i64 n{it}"))).join(","));
        let cases = [
            ("a::b", "expected NAME(ARGUMENTS)"),
            ("a::1b()", "expected a name such as"),
            ("a::b(float x)", "expected a type among"),
            ("a::b(tensor)", "expected an argument name"),
            ("a::b(tensor x, i64 x)", "two arguments are named 'x'"),
            ("a::b(out i64 n)", "only a tensor can be out"),
            ("a::b(new tensor[] xs)", "a list cannot be new"),
            ("a::b(f64? eps)", "a number cannot be absent"),
            ("a::b(tensor x, tensor y aliases x)", "only an out or inout tensor can share"),
            ("a::b(i64 n, out tensor y aliases n)", "which is no tensor argument"),
            ("a::b(tensor x, out tensor y like x)", "expected 'aliases' or 'overlaps'"),
            ("a::b(tensor x; tensor y)", "so it must be optional"),
            ("a::b(tensor x; new tensor? y)", "so it cannot be new"),
            ("a::b(group g, group h)", "at most one group"),
            (&too_many, "at most 32 arguments"),
        ];
        for (text, cause) in cases {
            let error = Schema::parse(text).unwrap_err();
            assert!(error.message().contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_schema_covers_only_its_own_earlier_versions() {
        let covers = |new: &str, old: &str| Schema::parse(new).unwrap().covers(&Schema::parse(old).unwrap());
        assert!(covers("a::b(tensor x; i64 n)", "a::b(tensor  x)"));
        assert!(!covers("a::b(tensor x)", "a::b(tensor x; i64 n)"));
        assert!(!covers("a::b(tensor x, i64 n)", "a::b(tensor x)"));
        assert!(!covers("a::b(out tensor x)", "a::b(tensor x)"));
    }
}
