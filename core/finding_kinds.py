"""Every kind of finding, declared once: its words, and what follows from it.

docs/reference/findings.md is generated from here.
"""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class FindingKind:
    code: str  # logs, projects and `--allow` hold it, so its spelling never changes
    title: str
    meaning: str = ""  # what the title leaves unsaid
    _: KW_ONLY
    remedy: str = ""
    loads_anyway: bool = False  # a server loads the export even if this is an error
    unchecked: bool = False  # something that decides loading was not checked
    allowable: bool = True  # False: past this error there is nothing to write
    public: bool = False  # its message tells only of the model, and so may be published
    caution: str = ""  # what the final verdict repeats of it; nothing of the user's


_INPUTS = (
    FindingKind("model", "this model cannot be quantized yet", allowable=False),
    FindingKind("target", "these settings do not go together", allowable=False),
    FindingKind("device", "that device cannot be used", allowable=False),
    FindingKind("output", "the output folder cannot be used", allowable=False),
    FindingKind("calibration", "the calibration data cannot be used", allowable=False),
    FindingKind("eval-data", "the rows to score on cannot be used", allowable=False),
    FindingKind("host", "the host cannot be used", allowable=False),
    FindingKind(
        "planned-only",
        "there are no weights to quantize",
        "A config alone can be planned, but not run.",
        remedy="Choose a folder with weights, or a Hub id.",
    ),
)


_SOURCE = (
    FindingKind("adapter-merged", "the adapter is merged in"),
    FindingKind(
        "adapter-unmerged",
        "an adapter lies beside the weights, and is not merged",
        remedy="Name it with `--adapter`.",
        loads_anyway=True,
    ),
    FindingKind(
        "base-model",
        "the tensors gain their usual prefix",
        "The source was saved as a base model.",
    ),
    FindingKind(
        "buffers-dropped",
        "tensors that no loader reads are left out",
        "Buffers and optimizer state are among them.",
    ),
    FindingKind(
        "card-unreadable",
        "the source's licence could not be read",
        remedy="Correct the YAML at the top of its card.",
        loads_anyway=True,
    ),
    FindingKind(
        "carried-over",
        "a part is copied unquantized",
        "It is a tower, a projector, a draft layer or a part that vLLM skips.",
    ),
    FindingKind(
        "class-named",
        "the export names its model class",
        "The source names another, or none.",
    ),
    FindingKind("config-text-left-out", "paths and notes in the configs are not copied"),
    FindingKind(
        "draft-absent",
        "the config declares a draft layer that is not there",
        "The export serves without speculative decoding.",
    ),
    FindingKind(
        "draft-mismatch",
        "the draft layer does not match the config",
        "The export serves without speculative decoding.",
    ),
    FindingKind(
        "family-converted",
        "it is exported as another family",
        "First-generation Qwen's context becomes its trained length.",
        public=True,
    ),
    FindingKind(
        "files-left-out",
        "some files are not copied",
        remedy="Copy any that you mean to publish.",
    ),
    FindingKind(
        "four-bit-source",
        "the source is already in 4 bits",
        "It is decoded first, and the errors add up.",
        remedy="Use the 16-bit original.",
    ),
    FindingKind("fp8-source", "the source is in FP8, and is decoded first"),
    FindingKind("head-dropped", "an unused head is left out"),
    FindingKind(
        "licence-missing",
        "the source's licence is not on this machine",
        remedy="Run while the Hub can be reached.",
        loads_anyway=True,
    ),
    FindingKind(
        "licence-unchecked",
        "the source's licence may not be on this machine",
        remedy="Run while the Hub can be reached.",
    ),
    FindingKind("names-mapped", "the tensors get the names that servers read"),
    FindingKind("names-unwrapped", "a trainer's prefix is taken off the names"),
    FindingKind("no-processor", "there is no image processor", remedy="Copy the base model's."),
    FindingKind("no-tokenizer", "the tokenizer cannot be read", remedy="Copy the base model's."),
    FindingKind(
        "stale-quantization",
        "the config says quantized, but the weights are not",
        "It is read as an unquantized source.",
    ),
    FindingKind("stop-added", "the token that ends a turn was made a stop"),
    FindingKind(
        "tekken-only",
        "the only tokenizer is in Mistral's own format",
        "A server finds no BOS or chat template in it.",
        remedy="Add the tokenizer files for transformers.",
        loads_anyway=True,
    ),
    FindingKind("tied-head", "the head repeats the embedding", "It is written once."),
    FindingKind(
        "gguf-unchecked",
        "this GGUF holds something that is not read",
        "The file is whole, but its model or its tokenizer could not be checked.",
        remedy="Try it in llama.cpp.",
        unchecked=True,
    ),
    FindingKind(
        "tokenizer-differs",
        "llama.cpp tokenizes some texts otherwise",
        "It has the tokenizer's rules but for a detail, which the message names.",
        public=True,
    ),
    FindingKind(
        "tokenizer-rules",
        "llama.cpp lacks this tokenizer's rules",
        "A GGUF can only name rules that are built into llama.cpp. With others the model would get wrong tokens.",
        remedy="Choose another format.",
        allowable=False,
    ),
    FindingKind(
        "text-only",
        "the export holds the language model alone",
        "The model's tower cannot be written as a projector file. Allowing this also leaves out one that can.",
        loads_anyway=True,
    ),
    FindingKind("projector-file", "the vision tower gets a file of its own", public=True),
    FindingKind(
        "pictures-differ",
        "llama.cpp 9222 computes this model's pictures a little differently",
        "Later builds have mended it, and read the same files.",
        public=True,
        caution="llama.cpp 9222 computes this family's pictures a little differently. Use a newer build.",
    ),
    FindingKind(
        "sound-left-out",
        "the export takes no sound",
        "A projector file gets the tower for pictures alone.",
        public=True,
        caution="The model's tower for sound is left out.",
    ),
    FindingKind(
        "projector-unused",
        "the projector file is missing, or is another model's",
        "The model is served without one, and takes only text.",
    ),
    FindingKind(
        "projector-damaged",
        "the projector file is damaged",
        "If allowed, the model is served without it.",
        remedy="Copy it again.",
        loads_anyway=True,
    ),
    FindingKind(
        "ollama-text-only",
        "in Ollama the export takes only text",
        "Ollama 0.24 runs only the projector files of SmolVLM and Mistral 3 rightly, so the Modelfile omits others.",
        public=True,
    ),
    FindingKind(
        "computed-otherwise",
        "llama.cpp computes this model a little differently",
        "The export's score, which follows transformers, does not show the difference.",
        loads_anyway=True,
        public=True,
    ),
    FindingKind(
        "context-shortened",
        "the context is cut to the sliding window",
        "llama.cpp would attend beyond the window, and so give other results in a longer text.",
        public=True,
        caution="Its context is cut to the model's sliding window, which llama.cpp does not apply.",
    ),
    FindingKind(
        "ollama-template",
        "Ollama's prompts differ from the model's own",
        "Ollama 0.24 runs no Jinja. The message says what the Modelfile could not keep of the chat template.",
        public=True,
    ),
    FindingKind(
        "tokenizer-too-new",
        "the tokenizer is too new for this server",
        remedy="Use the base model's, or a newer server.",
    ),
    FindingKind(
        "tower-missing",
        "the vision tower is missing, or a part of it",
        "If allowed, the export serves only text.",
        remedy="Copy the base model's.",
    ),
    FindingKind(
        "unknown-tensors",
        "some tensors are not part of the model",
        "If allowed, they are left out.",
        remedy="Save the model whole, with its config.",
        loads_anyway=True,
    ),
    FindingKind(
        "weights-unread",
        "some weight files are not read",
        remedy="Save the model whole, with its config.",
        loads_anyway=True,
    ),
)


_SERVER = (
    FindingKind(
        "activations-unrounded",
        "this GPU keeps activations in 16 bit",
        "A format for weights alone is as fast.",
    ),
    FindingKind("cache-unknown", "the size of the cache is not known", "`fits` is null."),
    FindingKind(
        "cannot-skip",
        "this server cannot leave those layers in 16 bit",
        remedy="Change `--skip`, the engine or the format.",
    ),
    FindingKind(
        "context-too-long",
        "the context is longer than the model takes",
        "If allowed, the model's limit is used.",
        remedy="Shorten `--context`.",
    ),
    FindingKind(
        "does-not-fit",
        "it does not fit on these GPUs",
        "The weights, the server and one request exceed the card.",
        remedy="Use more GPUs, fewer bits or a shorter `--context`.",
    ),
    FindingKind(
        "does-not-fit-whole",
        "it does not fit in this memory",
        "llama.cpp still starts, but far slower: it keeps the rest in main memory, or reads it from disk.",
        remedy="Use a smaller `--quant` or a shorter `--context`.",
        loads_anyway=True,
    ),
    FindingKind("cache-8-bit", "it fits only with the KV cache in 8 bit", "The serve line asks for that."),
    FindingKind(
        "engine-activation",
        "this server does not run this activation",
        remedy="Use another engine, or the original config.",
    ),
    FindingKind(
        "engine-family",
        "this server does not load this family",
        remedy="Use another engine.",
    ),
    FindingKind(
        "engine-format",
        "this server does not load this format",
        remedy="Use another engine or format.",
    ),
    FindingKind("engine-gpu", "this server does not run on this GPU", remedy="Use another engine."),
    FindingKind(
        "engine-task",
        "this server does not serve this kind of model",
        remedy="Use another engine.",
    ),
    FindingKind("engines", "the kernel depends on the server", "These experts miss the fast one."),
    FindingKind("other-engine-unverified", "another engine that reads this format may run it wrongly"),
    FindingKind(
        "expert-parallel",
        "the experts cannot be spread over the GPUs",
        remedy="Change `--tp`, or leave the option out.",
    ),
    FindingKind(
        "family-unverified",
        "no server has been seen to load such an export",
        "An error if it is known to fail; a warning if it is untried.",
        remedy="Use a verified format, or try an `rtn` export first.",
        unchecked=True,
    ),
    FindingKind(
        "float16",
        "this family cannot be served in float16",
        remedy="Use a GPU and kernels with bfloat16.",
    ),
    FindingKind(
        "head",
        "the head cannot be quantized",
        remedy="Leave out `--head-bits`.",
        allowable=False,
    ),
    FindingKind(
        "kv-cache",
        "the cache cannot be in FP8",
        remedy="Leave out `--kv-cache`.",
        allowable=False,
    ),
    FindingKind(
        "loads-wrong",
        "it would load, and compute wrong values",
        remedy="Use `--fix`, or follow the advice.",
    ),
    FindingKind(
        "misaligned",
        "the groups do not divide a layer evenly",
        "A group or FP8 block straddles two GPUs, or ends short.",
        remedy="Use `--fix` or another group size; or `repair`.",
    ),
    FindingKind("no-kernel", "no kernel takes this layer", remedy="Use another engine or format."),
    FindingKind(
        "one-group",
        "a Mamba layer must stay in 16 bit at this TP size",
        remedy="Use `--fix` or `--tp 1`.",
    ),
    FindingKind("pp", "the model cannot have so many stages", remedy="Lower `--pp`."),
    FindingKind(
        "slow-kernel",
        "a slower kernel is used",
        remedy="Use `--fix` or `repair`, or accept the speed.",
        public=True,
    ),
    FindingKind("too-wide", "a layer is too wide for this server", remedy="Use another format."),
    FindingKind(
        "tp",
        "the model does not divide among so many GPUs",
        remedy="Use a TP size that the advice names.",
    ),
    FindingKind(
        "vision-tp",
        "the vision tower does not divide among so many GPUs",
        remedy="Use a TP size that the advice names.",
    ),
    FindingKind(
        "vision-unchecked",
        "the server may not start with the vision tower undivided",
        remedy="Use a TP size that divides its heads.",
        unchecked=True,
    ),
)


_PLAN = (
    FindingKind("allocated", "the layers' widths are chosen", public=True),
    FindingKind(
        "costly-fix",
        "the fix makes the export much larger",
        "It adds over 5%.",
        remedy="Take the cheaper choice that it names.",
    ),
    FindingKind(
        "group-unused",
        "this format has no group size to set",
        remedy="Leave out `--group-size`.",
    ),
    FindingKind(
        "kept-16-bit",
        "a layer stays in 16 bit so that it loads",
        remedy="`--no-fix` refuses instead.",
        public=True,
    ),
    FindingKind("measurements-reused", "earlier measurements are used"),
    FindingKind(
        "padded",
        "a layer is padded with zeros, to load or for a better type",
        remedy="`--no-fix` refuses instead.",
        public=True,
    ),
    FindingKind(
        "size-partial",
        "the sizes leave out a tower",
        "`fits` is null.",
        remedy="Check a folder that has the weights.",
    ),
    FindingKind("size-room", "there is room for wider layers"),
    FindingKind("size-unused", "the size is more than this format can use"),
    FindingKind("skip-needless", "a skipped layer is never quantized anyway"),
    FindingKind(
        "skip-widened",
        "layers that are fused are skipped together",
        "An error if a part of the routed experts takes them all.",
        remedy="Narrow the pattern, or name the experts.",
        loads_anyway=True,
    ),
    FindingKind(
        "smaller-group",
        "smaller groups are used so that it loads",
        remedy="`--no-fix` refuses instead.",
        public=True,
    ),
)


_MACHINE = (
    FindingKind("connection-lost", "the connection to the host is lost", "The run goes on there."),
    FindingKind(
        "gpu-unusable",
        "the GPU cannot be used",
        "`auto` takes the CPU.",
        remedy="Run the `pip` line that it gives.",
        allowable=False,
    ),
    FindingKind(
        "kernel-fallback",
        "a fast kernel failed its check, and is not used",
        remedy="Run `bitlathe doctor`.",
    ),
    FindingKind(
        "low-disk",
        "the disk is too full",
        remedy="Make room, or choose another output.",
        loads_anyway=True,
    ),
    FindingKind(
        "low-memory",
        "there may be too little memory",
        remedy="Free some, or use another device.",
    ),
    FindingKind("out-of-memory", "memory ran out, so batches are smaller"),
    FindingKind("run-estimate", "what the run will need", "It gives the memory and the disk."),
)


_DATA = (
    FindingKind(
        "samples-grown",
        "a large model gets more samples",
        "It names any text that is downloaded for them.",
        remedy="`--samples` overrules it.",
        public=True,
    ),
    FindingKind(
        "starter-only",
        "the text for a large model could not be fetched",
        "The run goes on with the starter text, and the export is less close than it could be.",
        remedy="Run with the Hub in reach, or give `--calibration`.",
    ),
    FindingKind("calibration-bad-rows", "unreadable rows were left out"),
    FindingKind("calibration-blank-rows", "empty rows were left out"),
    FindingKind(
        "calibration-column",
        "which columns were read",
        remedy="`--column` names another.",
    ),
    FindingKind(
        "calibration-column-unclear",
        "the column that was read holds no prose, and another does",
        remedy="Name one with `--column`.",
        loads_anyway=True,
    ),
    FindingKind(
        "calibration-encoding",
        "a file's encoding was guessed",
        remedy="`--encoding` names another.",
    ),
    FindingKind(
        "calibration-few-samples",
        "the data gave fewer samples than were asked for",
        remedy="Add text.",
    ),
    FindingKind(
        "calibration-few-tokens",
        "there is little text to calibrate on",
        "Under 100 tokens is an error.",
        remedy="Add text.",
        loads_anyway=True,
    ),
    FindingKind(
        "calibration-ignored-files",
        "files of an unknown kind were left out",
        remedy="Name such a file to read it as text.",
    ),
    FindingKind(
        "calibration-layout",
        "some lines were left out or joined",
        remedy="If they are data, mend the file.",
    ),
    FindingKind("calibration-long-rows", "long rows were split or cut"),
    FindingKind(
        "calibration-unread-pictures",
        "the rows' pictures were left out",
        "They cannot be given to this model, so only the text beside them is read.",
    ),
    FindingKind(
        "calibration-only-pictures",
        "the starter text was added to the pictures",
        "Pictures alone would leave the model uncalibrated for text.",
        remedy="Name a source of text beside them.",
    ),
    FindingKind(
        "calibration-lost-text",
        "parts of the conversations were dropped",
        "The chat template drops them, or they are not text.",
        remedy="`--no-chat-template` keeps all text.",
    ),
    FindingKind("calibration-no-chat-template", "conversations were read as plain text"),
    FindingKind(
        "calibration-same-samples",
        "many samples are the same",
        remedy="Raise `--seq-len`.",
    ),
    FindingKind(
        "calibration-too-small",
        "calibration is too small to hold for other text",
        "A block does far worse on held-out text.",
        remedy="Use more, or more varied, samples.",
        public=True,
    ),
    FindingKind(
        "calibration-unused",
        "this method reads no calibration data",
        "An error if the data is not there.",
        loads_anyway=True,
    ),
    FindingKind(
        "pictures-shrunk",
        "some pictures were made smaller",
        "The model's processor would give one row's pictures more than 4,096 tokens, or nearly all its context.",
    ),
    FindingKind(
        "pictures-passed-over",
        "rows with pictures were passed over",
        "The model's processor or chat template fails on them, or they are longer than its context.",
        remedy="Mend or remove those rows.",
    ),
    FindingKind(
        "eval-data-unscored",
        "your own rows could not be scored",
        "Calibration uses them, or the original gives NaN.",
        remedy="Give other rows as `--eval-data`.",
    ),
    FindingKind(
        "rows-unjudged",
        "some rows cannot be judged",
        "They count as neither right nor wrong.",
        remedy="Mend the rows that it names.",
    ),
    FindingKind("task-rows-drawn", "a task has more rows than are asked", remedy="Raise `--eval-rows`."),
    FindingKind(
        "answers-streamed",
        "the model is read again for each token of the answers",
        "It does not fit in the device's free memory, so answering is slow.",
        remedy="Free some memory, or lower `--eval-rows`.",
        public=True,
    ),
    FindingKind("samples-shortened", "the samples were cut to the model's context"),
    FindingKind(
        "samples-too-long",
        "the samples are longer than the model's context",
        remedy="Lower `--seq-len`.",
        loads_anyway=True,
    ),
)


_RUN = (
    FindingKind(
        "expert-few-tokens",
        "some experts saw few tokens",
        "They borrow the whole layer's.",
        remedy="Use more, or more varied, samples.",
        public=True,
    ),
    FindingKind(
        "float16-overflow",
        "it must be served in bfloat16",
        "An activation exceeds 65,504. The serve line has the option.",
        public=True,
    ),
    FindingKind(
        "gptq-damping",
        "GPTQ needed more damping",
        remedy="Use more, or more varied, samples.",
    ),
    FindingKind(
        "gptq-fallback",
        "a layer was quantized without GPTQ",
        "Its Hessian could not be factored.",
        remedy="Use more, or more varied, samples.",
        public=True,
    ),
    FindingKind(
        "nan-activations",
        "a layer gave NaN or infinity",
        "Those samples are dropped. Over half of the tokens stops the run.",
        remedy="Check the model and the data.",
        public=True,
        caution="The original model gives NaN or infinity on some of the calibration samples, "
        "and the export can be expected to as well.",
    ),
    FindingKind(
        "nan-solve",
        "a solve was not finite, so the layer was plainly rounded",
        remedy="`--skip` it if its error is high.",
        public=True,
    ),
    FindingKind(
        "nan-statistics",
        "an input's statistics overflowed",
        "The weights alone are used.",
        remedy="Check the model.",
        public=True,
    ),
    FindingKind(
        "nan-weights",
        "the source holds weights that cannot be quantized",
        "They are not finite, or too large for 16-bit scales.",
        remedy="Download it again, or `--skip` the layer.",
    ),
    FindingKind(
        "no-gradients",
        "some blocks are refitted without gradients",
        "Or a derived family's queries and keys are rounded row by row.",
    ),
    FindingKind("tuned", "tuning brought the export closer", "Its figures leave out the head's rounding.", public=True),
    FindingKind(
        "not-tuned", "the export is as it was solved", "Tuning had nothing to work on, or gained nothing.", public=True
    ),
    FindingKind(
        "outputs-compared",
        "how close the outputs are",
        "It is for a classifier or an embedding model.",
    ),
    FindingKind(
        "poor-quality",
        "the export is far from the original",
        "KL, or the outputs' relative error, is above 0.5. The export stays, but the run exits 1.",
        remedy="Use a smaller group, or more bits.",
        loads_anyway=True,
        public=True,
        caution="The export is far from the original: its score is poor.",
    ),
    FindingKind("restarted", "the run started again from the beginning"),
    FindingKind(
        "resumed-elsewhere",
        "the run was resumed on another setup",
        "The device, workers, threads or release changed.",
    ),
    FindingKind(
        "resumed-samples",
        "the run was begun with other samples",
        remedy="To start afresh, delete the work folder.",
    ),
    FindingKind(
        "resumed-unchecked",
        "the saved blocks could not be checked",
        "An earlier release wrote no digests.",
    ),
    FindingKind(
        "run-not-recorded",
        "the run could not be added to the project",
        "The export has its own log.",
    ),
    FindingKind(
        "source-changed",
        "the source's weights were replaced",
        "Blocks before the first change are reused.",
    ),
    FindingKind(
        "work-damaged",
        "saved work was damaged, and is done again",
        remedy="Check the disk.",
    ),
)


_CHECKPOINT = (
    FindingKind(
        "cache-scales",
        "the FP8 cache has no usable scales",
        remedy="`repair` stops declaring it.",
    ),
    FindingKind("cache-unscaled", "the FP8 cache has a scale of 1"),
    FindingKind(
        "config-only",
        "only the settings were checked",
        remedy="Download it, and check its folder.",
    ),
    FindingKind(
        "dead-expert",
        "an expert has no usable input scale",
        remedy="`repair` gives it the widest range in its block.",
    ),
    FindingKind(
        "draft-skip-list",
        "the config is wrong about the draft layer",
        "Only speculative decoding fails.",
        remedy="`repair` rewrites the lists.",
    ),
    FindingKind(
        "expert-names",
        "the experts are named for another release",
        remedy="`repair` renames them.",
    ),
    FindingKind(
        "extra-tensor",
        "a tensor has no place in the model",
        remedy="`repair` leaves it out.",
    ),
    FindingKind(
        "layout-unchecked",
        "its layers could not be checked",
        "bitlathe does not know the layout.",
        unchecked=True,
    ),
    FindingKind("misnamed-tensor", "a tensor has the wrong name", allowable=False),
    FindingKind("misshapen-tensor", "a tensor has the wrong shape", allowable=False),
    FindingKind("missing-setting", "config.json lacks a setting", remedy="`repair` adds it."),
    FindingKind("missing-tensor", "a tensor is missing", allowable=False),
    FindingKind("mixed-unit", "the parts of a fused layer are stored differently"),
    FindingKind(
        "names-unchecked",
        "the server may not take some tensors by their names",
        remedy="`repair` stores them in the known way.",
        unchecked=True,
    ),
    FindingKind(
        "nan-scales",
        "some scales would give NaN",
        "They are not finite, or are 0 where the server divides.",
        allowable=False,
    ),
    FindingKind(
        "negative-scales",
        "negative scales would be loaded wrong",
        remedy="`repair` moves the signs into the codes.",
    ),
    FindingKind("no-class", "config.json names no model class", remedy="`repair` adds it."),
    FindingKind("nothing-to-repair", "there is nothing to repair", "The output is a copy."),
    FindingKind(
        "other-weights",
        "the server would read other weights",
        "It prefers `consolidated.safetensors`.",
        remedy="`repair` leaves that out.",
    ),
    FindingKind(
        "own-bits",
        "this server ignores the layers' own bits",
        remedy="Use a newer engine.",
    ),
    FindingKind(
        "quantized-layer",
        "the server takes this layer only in 16 bit",
        remedy="`repair` stores its values in float32.",
    ),
    FindingKind(
        "reordered",
        "the columns are declared as reordered",
        remedy="`repair` clears that, if they are in order.",
    ),
    FindingKind("repair", "what the repair changes"),
    FindingKind(
        "repeated-tensor",
        "two files disagree about a tensor",
        remedy="Delete the other copy.",
    ),
    FindingKind(
        "retired-setting",
        "config.json has a setting that is no longer read",
        remedy="`repair` removes it.",
    ),
    FindingKind(
        "rope-setting",
        "this server would not read the rope settings",
        remedy="`repair` adds the older keys.",
    ),
    FindingKind(
        "scalar-scale",
        "a scale is stored without a shape",
        remedy="`repair` reshapes it.",
    ),
    FindingKind(
        "scales-sampled",
        "only some of the scales were read",
        "There are over 1 GiB of them.",
    ),
    FindingKind("side-config", "the settings are not in config.json", remedy="`repair` adds them."),
    FindingKind(
        "skip-list",
        "the config is wrong about which layers are quantized",
        remedy="`repair` rewrites the lists.",
    ),
    FindingKind(
        "small-scales",
        "tiny scales would be loaded as zeros",
        "Marlin loses NVFP4 scales under 2^-6.",
        remedy="Use another GPU.",
    ),
    FindingKind(
        "stacked-experts",
        "this server does not read stacked experts",
        remedy="`repair` stores each apart.",
    ),
    FindingKind(
        "stale-index",
        "the index names files that are not there",
        remedy="`repair` writes a new one.",
    ),
    FindingKind(
        "tensor-names",
        "the server would not find some tensors",
        remedy="`repair` renames them.",
    ),
    FindingKind(
        "unequal-scales",
        "the parts of a fused layer have different scales",
        "vLLM uses one NVFP4 global scale for all.",
    ),
    FindingKind("unexpected-tensor", "a tensor does not match config.json"),
    FindingKind(
        "unknown-setting",
        "config.json has a key that this server refuses",
        remedy="`repair` removes it.",
    ),
)


_SELF_TEST = (
    FindingKind("kernel", "a kernel's speed"),
    FindingKind("quality", "quality beside plain rounding"),
    FindingKind("resume", "killing a run and resuming it"),
    FindingKind("run", "a whole run"),
    FindingKind("same-as-cpu", "the same run on the CPU"),
    FindingKind("scoring", "scoring on this device"),
)

TOPICS = {
    "Settings and inputs": _INPUTS,
    "The source": _SOURCE,
    "The server": _SERVER,
    "The plan": _PLAN,
    "The machine": _MACHINE,
    "The data": _DATA,
    "The run": _RUN,
    "A quantized checkpoint": _CHECKPOINT,
    "The self-test": _SELF_TEST,
}
KINDS = {kind.code: kind for kinds in TOPICS.values() for kind in kinds}


def kind_of(code: str) -> FindingKind:
    """A later release's log may hold an unknown code. It gets no title, and is not published."""
    return KINDS.get(code) or FindingKind(code, title="")
