//===- Process.cpp - Starting other programs ------------------------------===//

#include "Process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace autochunk::rt {

static std::optional<Path> asProgram(const Path &path) {
  std::error_code ignored;
  if (access(path.c_str(), X_OK) == 0 &&
      std::filesystem::is_regular_file(path, ignored))
    return std::filesystem::absolute(path);
  return std::nullopt;
}

std::optional<Path> findProgram(const std::string &name) {
  if (name.find('/') != std::string::npos)
    return asProgram(name);
  const char *variable = std::getenv("PATH");
  std::istringstream folders(variable ? variable : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');)
    if (auto program = asProgram(Path(folder) / name))
      return program;
  return std::nullopt;
}

static std::string readAll(int file) {
  std::string text;
  char buffer[4096];
  for (;;) {
    ssize_t count = read(file, buffer, sizeof buffer);
    if (count > 0)
      text.append(buffer, count);
    else if (count == 0 || errno != EINTR)
      return text;
  }
}

ProcessResult runProcess(std::vector<std::string> command,
                         const ProcessOptions &options) {
  std::vector<char *> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i)
    arguments[i] = command[i].data();

  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0)
    throwSystemError("start", command[0]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  if (options.captureErrors)
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  if (!options.folder.empty())
    posix_spawn_file_actions_addchdir_np(&actions, options.folder.c_str());
  pid_t child = 0;
  int failure = posix_spawn(&child, arguments[0], &actions, nullptr,
                            arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output = readAll(ends[0]);
  close(ends[0]);
  if (failure != 0) {
    errno = failure;
    throwSystemError("start", command[0]);
  }

  int status = 0;
  while (waitpid(child, &status, 0) < 0)
    if (errno != EINTR)
      throwSystemError("wait for", command[0]);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          output};
}

} // namespace autochunk::rt
