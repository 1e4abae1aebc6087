//! Strings that only some services use, and that may hold a secret.

use std::fmt;

use crate::Error;
use crate::error::Place;

/// Checks a value and gives its tidy form. The error never repeats the value.
pub(crate) type Check = fn(&str) -> Result<String, String>;

/// How much of a value may be printed.
#[derive(Clone, Copy)]
pub(crate) enum Show {
    Nothing,
    /// A URL without its user, password and query.
    Address,
    All,
}

/// A setting whose `${NAME}` references are read only by the service that uses it, and whose
/// `Display` and `Debug` leave out whatever may be secret.
#[derive(Clone)]
pub struct Secret {
    template: String,
    place: Place,
    show: Show,
    check: Check,
}

impl Secret {
    /// Checks at once whatever needs no variable, so that most mistakes show in every process.
    pub(crate) fn new(
        template: String,
        place: Place,
        show: Show,
        check: Check,
    ) -> Result<Self, Error> {
        let secret = Self { template, place, show, check };
        expand_with(&secret.template, |_| Ok(String::new())).map_err(|e| secret.error(e))?;
        if !secret.has_variables() {
            secret.expose()?;
        }
        Ok(secret)
    }

    /// The value, with `${NAME}` read from this process's environment.
    pub fn expose(&self) -> Result<String, Error> {
        expand(&self.template).and_then(|value| (self.check)(&value)).map_err(|e| self.error(e))
    }

    /// An error that names this setting and where it came from.
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        self.place.error(problem)
    }

    /// The value, unless it depends on the environment.
    pub(crate) fn literal(&self) -> Option<String> {
        if self.has_variables() { None } else { self.expose().ok() }
    }

    pub(crate) fn emptied(&self) -> Self {
        Self { template: String::new(), check: |_| Ok(String::new()), ..self.clone() }
    }

    fn has_variables(&self) -> bool {
        expand_with(&self.template, |_| Err(String::new())).is_err()
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = || self.expose().unwrap_or_else(|_| self.template.clone());
        match self.show {
            Show::Nothing => f.pad("***"),
            // A path from the environment may itself be the secret, as in a webhook's URL.
            Show::Address => f.pad(&address(&value(), !self.has_variables())),
            Show::All => f.pad(&value()),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.to_string())
    }
}

/// Works on the text, since a URL that no parser accepts still holds its password.
fn address(url: &str, with_path: bool) -> String {
    let is_scheme = |s: &str| s.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    let Some((scheme, rest)) = url.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
        return "***".to_owned();
    };
    let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    if credentials.contains(['?', '#']) || (!with_path && credentials.contains('/')) {
        // The '@' may be inside the query or path, and then a secret may follow it.
        return format!("{scheme}://***");
    }
    let end = rest.find(|c| matches!(c, '?' | '#') || (c == '/' && !with_path));
    format!("{scheme}://{}", &rest[..end.unwrap_or(rest.len())])
}

/// Text that [`expand`] gives back unchanged.
pub(crate) fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

pub(crate) fn expand(template: &str) -> Result<String, String> {
    expand_with(template, |name| {
        std::env::var(name).map_err(|error| match error {
            std::env::VarError::NotPresent => format!(
                "the environment variable {name} is not set; set it, or write $${{{name}}} to \
                 keep the text as it is"
            ),
            std::env::VarError::NotUnicode(_) => {
                format!("the environment variable {name} is not UTF-8")
            }
        })
    })
}

fn expand_with(
    mut rest: &str,
    lookup: impl Fn(&str) -> Result<String, String>,
) -> Result<String, String> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            text.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (name, after) = (after.split_once('}').filter(|(name, _)| is_name(name.trim())))
            .ok_or("${ must start a variable such as ${NAME}; for a plain ${ write $${")?;
        text.extend([before, &lookup(name.trim())?]);
        rest = after;
    }
    Ok(text + rest)
}
