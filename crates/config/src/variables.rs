//! Expands `${NAME}` inside a value from the environment.

/// Text that [`expand`] gives back unchanged.
pub(crate) fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

/// Refuses a malformed reference, and reads no variable.
pub(crate) fn check_references(template: &str) -> Result<(), String> {
    expand_with(template, |_| Ok(String::new())).map(drop)
}

pub(crate) fn has_references(template: &str) -> bool {
    expand_with(template, |_| Err(String::new())).is_err()
}

/// The variables that a template reads.
pub(crate) fn references(template: &str) -> Vec<String> {
    let mut names = Vec::new();
    let _ = expand_with(template, |name| {
        names.push(name.to_owned());
        Ok(String::new())
    });
    names
}

pub(crate) fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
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
    mut lookup: impl FnMut(&str) -> Result<String, String>,
) -> Result<String, String> {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            text.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (name, after) =
            (after.split_once('}').filter(|(name, _)| is_variable_name(name.trim())))
                .ok_or("${ must start a variable such as ${NAME}; for a plain ${ write $${")?;
        text.extend([before, &lookup(name.trim())?]);
        rest = after;
    }
    Ok(text + rest)
}
