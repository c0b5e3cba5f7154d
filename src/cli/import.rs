//! `peft import`

use std::path::{Path, PathBuf};

use clap::Args;

use super::console::print;
use crate::error::{Error, Result};
use crate::files::{self, shell_word};
use crate::import::{Choices, Trainer, import};

#[derive(Args)]
pub struct ImportArgs {
    /// The other trainer's YAML file
    file: PathBuf,
    /// The recipe to create
    #[arg(long, value_name = "FILE", default_value = "lora.toml")]
    output: PathBuf,
    /// Whose config it is, if its keys do not say
    #[arg(long)]
    trainer: Option<Trainer>,
    /// The command of TRL that the config is for, if its keys do not say
    #[arg(long, value_parser = ["sft", "dpo", "kto", "grpo", "reward", "distillation"])]
    task: Option<String>,
    /// For GRPO: a built-in score, such as `number`, to take the place of the config's reward functions
    #[arg(long, value_name = "METRIC")]
    reward: Vec<String>,
}

pub fn run(arguments: &ImportArgs) -> Result<()> {
    let output = &arguments.output;
    let template_path = &output.with_extension("chat.jinja");
    require_free(output)?;
    let choices = Choices {
        trainer: arguments.trainer,
        task: arguments.task.as_deref(),
        rewards: &arguments.reward,
        template_path,
    };
    let imported = import(&arguments.file, &choices)?;

    if let Some(folder) = output.parent() {
        files::create_folder(folder)?;
    }
    let mut written = output.display().to_string();
    if let Some(template) = &imported.chat_template {
        // An earlier import may have left the same template.
        if files::read_text(template_path).ok().as_ref() != Some(template) {
            require_free(template_path)?;
            files::write(template_path, template)?;
        }
        written += &format!(" and its chat template {}", template_path.display());
    }
    files::write(output, &imported.recipe)?;

    let mut lines = vec![format!("wrote {written}, from a config of {}", imported.trainer.name())];
    lines.extend(imported.remarks);
    let recipe =
        if output == Path::new("lora.toml") { String::new() } else { format!(" {}", shell_word(output)) };
    lines.push(format!("next: peft preview{recipe}, and then peft train{recipe}"));
    print(lines.join("\n") + "\n")
}

fn require_free(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        let cause = format!("{} exists already", path.display());
        return Err(Error::input(cause, "move it away, or name another recipe with `--output`"));
    }
    Ok(())
}
