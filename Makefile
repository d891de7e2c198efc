PYTHON ?= python3
RUN = @$(PYTHON) -I scripts/run.py
ON = --release="$$RELEASE" --overlay="$$OVERLAY"

# These, and all on the command line but PYTHON, are text. Make never expands them, and
# the shell reads them from its environment, so a quote or a $ is only a character.
TEXT := RELEASE DEVICE ARCH WHEEL BASE_IMAGE TAG CONTAINER_TOOL VENV STOCK SUITE K
TEXT += CORPUS PATCH TO SINCE ONTO UPSTREAM UPGRADE OVERLAY FROM INTO CXX VLLM_PATCHES_CACHE
TEXT += $(foreach name,$(filter-out PYTHON,$(.VARIABLES)),$(if $(filter command,$(origin $(name))),$(name)))
GIVEN := $(foreach name,$(sort $(TEXT)),$(if $(filter-out default undefined,$(origin $(name))),$(name)))
$(foreach name,$(GIVEN),$(eval override export $(name) := $$(value $(name))))

.PHONY: help wheel patcher verify installable image test-image env demo test test-upstream lint
.PHONY: tree export refresh backport status release prove bump port stage submodule lock bench accept

help:
	@sed -n 's/^\([a-z-]*\): ## \(.*\)/  make \1	\2/p' Makefile | expand -t 22
	@echo 'Variables: RELEASE (0.35.0), DEVICE (cuda or cpu). See docs/building.md.'
	@echo 'OVERLAY=folder adds your own patches. See docs/overlays.md.'

wheel: ## Build the patched wheel in dist/ (DEVICE=, ARCH=)
	$(RUN) wheel $(ON) --device="$$DEVICE" --arch="$$ARCH"

patcher: ## Write one file in dist/ that patches an installed vLLM (RELEASE=, OVERLAY=)
	$(RUN) patcher $(ON)

verify: ## Check that a wheel is the official one plus exactly this series (WHEEL=)
	$(RUN) verify --wheel="$$WHEEL" --overlay="$$OVERLAY"

installable: ## Let pip and uv install your overlay's folder (OVERLAY=, RELEASE=, DEVICE=)
	$(RUN) installable $(ON) --device="$$DEVICE"

image: ## Build the pinned container image (DEVICE=, BASE_IMAGE=, TAG=, CONTAINER_TOOL=)
	$(RUN) image $(ON) --device="$$DEVICE" --base="$$BASE_IMAGE" --tag="$$TAG" --tool="$$CONTAINER_TOOL"

test-image: ## Build the CPU image on a local base, and serve from it (DEVICE=, K=)
	$(RUN) test-image $(ON) --device="$$DEVICE" --keyword="$$K"

env: ## Make a test environment with the CPU wheel (VENV=; STOCK=1 for the stock CPU build)
	$(RUN) env $(ON) --venv="$$VENV" --stock="$$STOCK"

demo: ## Show the stock CPU build beside the patched one, on small real models
	$(RUN) demo $(ON)

accept: ## Check the features of an installed vLLM on its own device (INTO=python, K=)
	$(RUN) accept --overlay="$$OVERLAY" --into="$$INTO" --keyword="$$K"

test: ## Run the tests (RELEASE= for all of one, SUITE=unit|tooling|engine, K=, DEVICE=)
	$(RUN) test $(ON) --suite="$$SUITE" --keyword="$$K" --device="$$DEVICE"

test-upstream: ## Compare upstream's own tests on the stock CPU build and the patched one (RELEASE=, K=)
	$(RUN) test-upstream $(ON) --keyword="$$K"

lint: ## Run ruff, mypy, import-linter, actionlint and the series checks (RELEASE=)
	$(RUN) lint $(ON)

tree: ## Turn the series into commits in vllm/
	$(RUN) tree $(ON)

export: ## Turn the commits in vllm/ back into the series
	$(RUN) export $(ON)

refresh: ## Carry your overlay's patches over an update of ours (OVERLAY=)
	$(RUN) refresh $(ON)

backport: ## Merge an upstream fix into the series or your overlay (FROM=file)
	$(RUN) backport $(ON) --from="$$FROM"

status: ## Show each series and which patch needs which, and write docs/patches.md
	$(RUN) status $(ON)

release: ## Give each series that has changed its next revision (RELEASE=)
	$(RUN) release $(ON)

prove: ## Check that each patch's test fails without it and passes with it (RELEASE=, PATCH=)
	$(RUN) prove $(ON) --patch="$$PATCH"

bump: ## Carry RELEASE's series over to another release (TO=)
	$(RUN) bump $(ON) --to="$$TO"

port: ## Carry what changed in RELEASE's series to another existing release (TO=, SINCE=)
	$(RUN) port $(ON) --to="$$TO" --since="$$SINCE"

stage: ## Make a branch and a pull request text for upstream (PATCH=, RELEASE=, ONTO=)
	$(RUN) stage $(ON) --patch="$$PATCH" --onto="$$ONTO"

submodule: ## Put upstream's history under vllm/ (UPSTREAM=mirror)
	$(RUN) submodule $(ON) --upstream="$$UPSTREAM"

lock: ## Regenerate the lock files (UPGRADE=1 takes the newest versions)
	$(RUN) lock $(ON) --upgrade="$$UPGRADE"

bench: ## Measure the figures, and write them into docs/ (RELEASE=, SUITE=, DEVICE=, CORPUS=)
	$(RUN) bench $(ON) --suite="$$SUITE" --device="$$DEVICE" --corpus="$$CORPUS"
