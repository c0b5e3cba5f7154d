//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use serde_json::json;

use super::combine::CombineArgs;
use super::import::ImportArgs;
use super::init::InitArgs;
use super::overrides::overrides;
use super::push::PushArgs;
use super::recipe_args::{RecipeArgs, RunArgs};
use super::report::ReportArgs;
use crate::config::{Grid, Layers};
use crate::error::Result;
use crate::export::MergeBase;
use crate::run::Existing;
use crate::run::bundle::Bundle;
use crate::sweep::winner_or_self;

const FIRST_STEPS: &str = "\
To begin:
  peft init --data rows.csv
  peft train
  peft generate --from runs/lora";

/// Train LoRA and QLoRA adapters
#[derive(Parser)]
#[command(name = "peft", version, after_help = FIRST_STEPS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a commented lora.toml for your data, or for a small sample, ready to train
    Init(InitArgs),
    /// Write a recipe from a YAML file of Axolotl, LLaMA-Factory or TRL
    Import(ImportArgs),
    /// Train one adapter
    Train {
        #[command(flatten)]
        recipe: RunArgs,
        /// Carry on from the newest checkpoint in the output folder
        #[arg(long)]
        resume: bool,
        /// Replace the run that the output folder holds
        #[arg(long, conflicts_with = "resume")]
        overwrite: bool,
        /// Show at the end where the time of the steps went
        #[arg(long)]
        profile: bool,
    },
    /// Show the memory of each device, the steps and the time, without loading weights
    Plan {
        #[command(flatten)]
        recipe: RecipeArgs,
        /// Plan memory for other hardware, such as 2x24GiB or 24GiB,12GiB
        #[arg(long, value_name = "COUNTxMEMORY")]
        gpus: Option<String>,
        /// Print the plan as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show rows as the model will see them, trained tokens marked
    Preview {
        #[command(flatten)]
        recipe: RecipeArgs,
        /// How many rows to show
        #[arg(long, value_name = "N", default_value_t = 3)]
        rows: usize,
        /// Print each row's input_ids and labels as a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure the loss and the scores on held-out rows: of a run, else of the base model
    Eval {
        #[command(flatten)]
        recipe: RecipeArgs,
        /// A run, which needs no recipe; or a sweep, a checkpoint, a PEFT adapter or a merged model
        #[arg(long, value_name = "DIR", value_parser = run_folder())]
        from: Option<PathBuf>,
        /// Print the metrics as JSON
        #[arg(long)]
        json: bool,
    },
    /// Talk to an adapter or a merged model
    #[command(after_help = "To change a template argument: --set data.chat_template_kwargs.NAME=VALUE")]
    Generate(GenerateArgs),
    /// Answer over HTTP, with OpenAI's API
    Serve(ServeArgs),
    /// Print a model's labels, score, entities or embedding, one JSON line a row
    Predict {
        #[command(flatten)]
        source: SourceArgs,
        /// The rows, laid out as in training; --set data.KEY=VALUE reads them another way [default: standard input]
        #[arg(long, value_name = "FILE")]
        input: Option<PathBuf>,
    },
    /// Fold an adapter into its base model
    Merge(MergeArgs),
    /// Write the adapter alone, for llama.cpp and Ollama
    Export {
        #[command(flatten)]
        source: SourceArgs,
        /// The file to create
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
        #[arg(long, value_enum, default_value_t = AdapterFormat::Gguf)]
        format: AdapterFormat,
    },
    /// Train and compare many adapters
    Sweep(SweepArgs),
    /// Write one self-contained HTML page for a run, a sweep, or several runs side by side
    Report(ReportArgs),
    /// Add adapters of one base into one adapter
    Combine(CombineArgs),
    /// Upload an adapter or a merged model to the Hugging Face Hub
    Push(PushArgs),
    /// List the devices and libraries, and check every kernel on each device
    Doctor {
        /// Check only this device, such as vulkan:0; it may be repeated
        #[arg(long, value_name = "NAME")]
        device: Vec<String>,
        /// Print the findings as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the recipe's JSON schema, for editors
    Schema,
}

/// Reads the value of `--from`, where a sweep stands for its winner.
fn run_folder() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(winner_or_self)
}

#[derive(Args)]
pub struct MergeArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// The folder, or the GGUF file, to create [default: merged, or merged.gguf]
    #[arg(long, value_name = "PATH")]
    pub output: Option<PathBuf>,
    /// [default: gguf where --output ends in .gguf, else safetensors]
    #[arg(long, value_enum)]
    pub format: Option<ModelFormat>,
    /// The type of the merged weights; the quantized ones are GGUF's [default: the base model's; f16 in GGUF]
    #[arg(long, value_enum, value_name = "TYPE")]
    pub dtype: Option<WeightType>,
    /// The weights that the adapter is added to
    #[arg(long, value_enum, default_value_t = MergeBase::Dequantized)]
    pub base: MergeBase,
    /// Do not read the result back to compare it with the model as trained
    #[arg(long)]
    pub no_verify: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ModelFormat {
    Safetensors,
    Gguf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum AdapterFormat {
    Gguf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum WeightType {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(name = "q8_0", alias = "Q8_0")]
    Q8_0,
    #[value(name = "q4_0", alias = "Q4_0")]
    Q4_0,
    #[value(name = "q4_k_m", alias = "Q4_K_M")]
    Q4KM,
}

#[derive(Args)]
pub struct GenerateArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// What to answer; without it, standard input is (at a terminal, as a conversation)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Answer each row of a data file, and print a line of JSON for it
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub input: Option<PathBuf>,
    /// Write those lines to a new file, which keeps the finished rows if the command is interrupted
    #[arg(long, value_name = "FILE", requires = "input", conflicts_with = "prompt")]
    pub output: Option<PathBuf>,
    /// Answer only the file's first rows
    #[arg(long, value_name = "N", requires = "input", conflicts_with = "prompt")]
    pub limit: Option<NonZeroUsize>,
    /// The rows that are answered at once; it changes no answer [default: 16, or 64 on GPUs]
    #[arg(long, value_name = "N", requires = "input", conflicts_with = "prompt")]
    pub batch_size: Option<NonZeroUsize>,
    /// The system message [default: the one that all training rows had]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Show the base model's answer too
    #[arg(long)]
    pub compare: bool,
    /// The longest answer, in tokens
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub max_new_tokens: usize,
    /// End an answer before this text; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,
    #[command(flatten)]
    pub sampling: SamplingArgs,
}

#[derive(Args)]
pub struct SamplingArgs {
    /// Sample at this temperature [default: 0, which is greedy; 1 with --top-k, --top-p or --min-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f64>,
    /// Sample from so many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Sample from the likeliest tokens that have this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// Sample from the tokens that have this share of the likeliest one's probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub min_p: Option<f64>,
    /// Above 1, makes the tokens of the prompt and of the answer so far less likely
    #[arg(long, value_name = "R", allow_negative_numbers = true, default_value_t = 1.0)]
    pub repetition_penalty: f64,
    /// Makes sampled answers repeat [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

#[derive(Args)]
pub struct SourceArgs {
    /// A run, a sweep, a checkpoint, a PEFT adapter or a merged model; or the id of one on the Hub
    #[arg(long, value_name = "DIR", value_parser = run_folder())]
    pub from: PathBuf,
    /// Change one of its model settings, such as model.name_or_path=FOLDER
    #[arg(long, value_name = "model.KEY=VALUE")]
    set: Vec<String>,
}

impl SourceArgs {
    /// Opens `--from`, under the `--set` flags of the model.
    pub fn open(&self) -> Result<Bundle> {
        Bundle::open(&self.from, Layers::default(), self.overrides(&["model."])?)
    }

    /// `sections` are those that the command uses, such as `model.`.
    pub fn overrides(&self, sections: &[&str]) -> Result<Layers> {
        overrides(&self.set, sections)
    }
}

#[derive(Args)]
pub struct ServeArgs {
    /// A run, a checkpoint, a PEFT adapter or a merged model; several adapters share their base
    #[arg(long, value_name = "DIR", required = true, num_args = 1.., value_parser = run_folder())]
    pub from: Vec<PathBuf>,
    /// The address to listen on; any other needs --api-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub host: String,
    /// With 0, a free one is chosen, and printed
    #[arg(long, value_name = "N", default_value_t = 8000)]
    pub port: u16,
    /// The key that clients must send [default: that of PEFT_API_KEY]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    pub api_key: Option<String>,
    /// The answers that are written at once; it changes none of them [default: 16, or 64 on GPUs]
    #[arg(long, value_name = "N")]
    pub batch_size: Option<NonZeroUsize>,
    /// Change one of the model settings, such as model.device_map=cpu
    #[arg(long, value_name = "model.KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Args)]
pub struct SweepArgs {
    #[command(flatten)]
    recipe: RunArgs,
    /// The ranks to try
    #[arg(long, value_name = "R1,R2", value_delimiter = ',')]
    ranks: Vec<usize>,
    /// A recipe key and the values to try, such as train.learning_rate=1e-4,3e-4
    #[arg(long, value_name = "KEY=V1,V2")]
    grid: Vec<String>,
    /// What alpha keeps as the rank varies: its ratio to the rank, or its value [default: fixed]
    #[arg(long, value_parser = ["ratio", "fixed"])]
    alpha: Option<String>,
    /// Stop weak trials early, by successive halving
    #[arg(long)]
    prune: bool,
    /// Train a trial at a time on each of these [default: every GPU, if a trial fits on one]
    #[arg(long, value_name = "D1,D2", value_delimiter = ',')]
    devices: Vec<String>,
    /// Carry on the sweep in the output folder, or join it while it runs
    #[arg(long)]
    pub resume: bool,
    /// Replace the sweep that the output folder holds
    #[arg(long, conflicts_with = "resume")]
    pub overwrite: bool,
    /// Print the winner as JSON, in place of the table
    #[arg(long)]
    pub json: bool,
}

impl SweepArgs {
    /// The flags come after all layers of the recipe.
    pub fn grid(&self) -> Result<Grid> {
        let (file, mut later) = self.recipe.layers()?;
        for (name, is_given, value) in [
            ("ranks", !self.ranks.is_empty(), json!(self.ranks)),
            ("alpha", self.alpha.is_some(), json!(self.alpha)),
            ("prune", self.prune, json!(true)),
            ("devices", !self.devices.is_empty(), json!(self.devices)),
        ] {
            if is_given {
                later.push_text(format!("sweep.{name}"), format!("--{name}"), &value.to_string());
            }
        }
        let mut grid = Grid::new(file.then(later))?;
        self.grid.iter().try_for_each(|assignment| grid.vary(assignment))?;
        Ok(grid)
    }
}

pub fn existing(resume: bool, overwrite: bool) -> Existing {
    match (resume, overwrite) {
        (true, _) => Existing::Resume,
        (_, true) => Existing::Overwrite,
        _ => Existing::Refuse,
    }
}
