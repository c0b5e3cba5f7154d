//! What a run takes over from the run whose adapter it starts from.
//!
//! The chat template comes with that adapter's tokenizer, and `model.quant` is chosen when the job is placed.

use std::path::Path;

use super::names::PROMPTING_FILE;
use super::origin::Origin;
use super::recipe::{has_stored_recipe, stored_recipe};
use crate::config::{ChatSettings, Layers, Recipe};
use crate::data::Prompting;
use crate::error::{Error, Result, quoted};
use crate::files::read_json;

/// How the run in `folder` prompts. Adapters of other trainers do not say.
pub fn prompting_of(folder: &Path) -> Result<Option<Prompting>> {
    let path = folder.join(PROMPTING_FILE);
    if path.is_file() { read_json(&path).map(Some) } else { Ok(None) }
}

/// Gives `recipe` the settings that it leaves open, from the run of its `lora.init_from`. Returns a sentence for the
/// log, if it has taken any.
pub fn inherit(recipe: &mut Recipe) -> Result<Option<String>> {
    let Some(folder) = recipe.lora.init_from.clone().filter(|_| recipe.may_inherit()) else {
        return Ok(None);
    };
    let place = recipe.place_of("lora.init_from");
    let taken = take_settings(recipe, &folder).map_err(|error| error.at(place))?;
    if taken.is_empty() {
        return Ok(None);
    }
    let mut sentence = format!("carrying on as {} did, with its {}", folder.display(), quoted(&taken));
    if taken.contains(&"data.as_chat") {
        sentence += "; so plain prompts go through its chat template, unless `data.as_chat` is false";
    }
    Ok(Some(sentence))
}

fn take_settings(recipe: &mut Recipe, folder: &Path) -> Result<Vec<&'static str>> {
    let mut settings = ChatSettings::default();
    if let Some(prompting) = prompting_of(folder)?.filter(|prompting| prompting.chat) {
        settings.as_chat = true;
        settings.system = prompting.system.as_deref().map(as_template);
        settings.arguments = prompting.chat_template_kwargs;
    }
    let mut taken = recipe.inherit(settings, &folder.join(PROMPTING_FILE).display().to_string());
    if toml::Table::try_from(&recipe.data.chat_template_kwargs).is_err() {
        let cause = "its template arguments hold a null, which a recipe cannot record";
        return Err(Error::input(cause, "set them in `data.chat_template_kwargs`"));
    }

    let earlier = if has_stored_recipe(folder) { Some(stored_recipe(folder)?) } else { None };
    let date = earlier.as_ref().and_then(|earlier| earlier.data.template_date.clone());
    if date.is_some() && recipe.data.template_date.is_none() {
        recipe.data.template_date = date;
        taken.push("data.template_date");
    }
    let double_quant = match earlier {
        Some(earlier) => Some(earlier.model.double_quant),
        None => published_settings(folder)?.map(|published| published.model.double_quant),
    };
    if double_quant == Some(!recipe.model.double_quant) && !recipe.is_set("model.double_quant") {
        recipe.model.double_quant = !recipe.model.double_quant;
        taken.push("model.double_quant");
    }
    Ok(taken)
}

/// The settings of an adapter that has come without its recipe.
fn published_settings(folder: &Path) -> Result<Option<Recipe>> {
    let Some(origin) = Origin::read(folder)? else { return Ok(None) };
    let mut layers = Layers::default();
    origin.imply_settings(&mut layers, folder);
    layers.resolve().map(Some)
}

/// The Jinja template that gives `text` for every row.
pub fn as_template(text: &str) -> String {
    let is_literal = !text.contains('\r') && ["{{", "{%", "{#"].iter().all(|tag| !text.contains(tag));
    if is_literal { text.to_owned() } else { format!("{{{{ {} }}}}", serde_json::Value::from(text)) }
}
