//! Takes the user and the password out of Java's `sasl.jaas.config`, which looks like
//! `some.LoginModule required username="a" password='b';`.

use std::collections::BTreeMap;

use regex::Regex;

use super::Translation;

const NAME: &str = "sasl.jaas.config";
const OPTION: &str = r#"([\w.-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;"']+))"#;

pub(super) fn translate(translation: &mut Translation<'_>) {
    let Some(property) = translation.left.remove(NAME) else { return };
    if translation.overrides(&["sasl.username"]) && translation.overrides(&["sasl.password"]) {
        return;
    }
    match login(&property.value) {
        Ok([user, password]) => {
            translation.set("sasl.username", &property, user);
            translation.set("sasl.password", &property, password);
        }
        Err(problem) => translation.refuse(NAME, &property, problem),
    }
}

fn login(text: &str) -> Result<[String; 2], &'static str> {
    let regex = |pattern: &str| Regex::new(pattern).expect("the pattern is valid");
    let whole = regex(&format!(r"^([\w.$]+)\s+\w+((?:\s*{OPTION})*)\s*;?$")).captures(text).ok_or(
        "must be one login module with its options, as in org.apache.kafka.common.security.plain.\
         PlainLoginModule required username=\"…\" password=\"…\";",
    )?;
    if !["PlainLoginModule", "ScramLoginModule"].iter().any(|module| whole[1].ends_with(module)) {
        return Err("only PlainLoginModule and ScramLoginModule are built in; get a user and \
                    password, or a client certificate");
    }
    let (mut options, escape) = (BTreeMap::new(), regex(r"\\(.)"));
    for option in regex(OPTION).captures_iter(&whole[2]) {
        let (_, [name, value]) = option.extract();
        options.insert(name.to_lowercase(), escape.replace_all(value, "$1").into_owned());
    }
    match (options.remove("username"), options.remove("password")) {
        _ if !options.is_empty() => {
            Err("has an option besides username and password, such as that \
                                         of a delegation token; log in as a user")
        }
        (Some(user), Some(password)) => Ok([user, password]),
        _ => Err("lacks a username or a password; if it goes on in the next line, end this one \
                  with a backslash and no space after that"),
    }
}
