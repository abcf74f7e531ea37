//! What a module accepts and returns. Validation, `--help` and `--describe` all read this.

pub struct Module {
    pub name: &'static str,
    pub about: &'static str,
    pub options: &'static [Opt],
    /// The keys of a result, beside Ansible's own (`changed`, `failed`, `msg`, `warnings`, `diff`).
    pub returns: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub struct Opt {
    pub name: &'static str,
    pub kind: Kind,
    /// As a user would type it. Empty for none.
    pub default: &'static str,
    pub required: bool,
    pub about: &'static str,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Bool,
    /// A whole number from the first bound to the second.
    Int(u64, u64),
    Text,
    Path,
    Choice(&'static [&'static str]),
    /// Words; the function says what is wrong with a bad one.
    List(fn(&str) -> Result<(), String>),
    ChoiceList(&'static [&'static str]),
    /// What one of our own programs wrote. It may be as large as a cluster.
    Data,
}

impl Opt {
    pub const fn new(
        name: &'static str,
        kind: Kind,
        default: &'static str,
        about: &'static str,
    ) -> Self {
        Self {
            name,
            kind,
            default,
            required: false,
            about,
        }
    }

    pub const fn required(self) -> Self {
        Self {
            required: true,
            ..self
        }
    }

    pub fn choices(&self) -> Option<&'static [&'static str]> {
        match self.kind {
            Kind::Choice(choices) | Kind::ChoiceList(choices) => Some(choices),
            _ => None,
        }
    }

    /// The type's name in Ansible's module documentation.
    pub fn type_name(&self) -> &'static str {
        match self.kind {
            Kind::Bool => "bool",
            Kind::Int(..) => "int",
            Kind::Text | Kind::Choice(_) => "str",
            Kind::Path => "path",
            Kind::Data => "raw",
            Kind::List(_) | Kind::ChoiceList(_) => "list",
        }
    }
}
