# Finds headers among the packages that pip installed.

# Outside pip, use the checkout's .venv. A git worktree shares the main checkout's.
if(NOT Python_EXECUTABLE)
  execute_process(COMMAND git rev-parse --path-format=absolute --git-common-dir
                  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                  OUTPUT_VARIABLE git_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  cmake_path(GET git_dir PARENT_PATH main_checkout)
  find_program(Python_EXECUTABLE NAMES python python3 NAMES_PER_DIR
               HINTS ${PROJECT_SOURCE_DIR}/.venv/bin ${main_checkout}/.venv/bin)
endif()

# Sets <name>_version, <name>_folder, which the package was unpacked into, and <name>_licence, the
# path of its own licence. All are empty if it is not installed.
function(keel_find_python_package name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c [[
import sys
from importlib import metadata
package = metadata.distribution(sys.argv[1])
licences = [file for file in package.files or () if file.name == "LICENSE"]
licence = min(licences, key=lambda file: (".dist-info" not in str(file), len(file.parts)), default="")
print(package.version, package.locate_file(""), licence and licence.locate(), sep=";", end="")]]
            ${name}
    OUTPUT_VARIABLE facts ERROR_QUIET)
  list(POP_FRONT facts ${name}_version ${name}_folder ${name}_licence)
  return(PROPAGATE ${name}_version ${name}_folder ${name}_licence)
endfunction()
