//! The `scaler` table.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::command::check_command;
use crate::setting::Setting;
use crate::{Error, Secret};

#[derive(Clone, Debug)]
pub enum Scaler {
    Process,
    /// A program and its arguments, with `{queue}`, `{service}` and `{desired}` still in them.
    Command(Vec<Secret>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(tag = "type")]
pub(crate) enum ScalerSettings {
    Process,
    Command(CommandSettings),
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct CommandSettings {
    /// Run at each change, with `{queue}`, `{service}` and `{desired}` filled in.
    #[schemars(length(min = 1), extend("x-command" = true))]
    #[schemars(extend("x-example" = r#"["./scale", "{queue}", "{service}", "{desired}"]"#))]
    command: Vec<Secret>,
}

impl ScalerSettings {
    pub fn resolve(self, table: &Setting) -> Result<Scaler, Error> {
        let Self::Command(CommandSettings { mut command }) = self else {
            return Ok(Scaler::Process);
        };
        let setting = table.at("command");
        check_command(&mut command, &setting)?;
        if command.iter().all(|word| word.literal().is_some_and(|w| !w.contains("{desired}"))) {
            return Err(setting.error("never passes on the count; put {desired} in an argument"));
        }
        Ok(Scaler::Command(command))
    }
}
