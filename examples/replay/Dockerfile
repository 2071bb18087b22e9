# From the top of the repository, after `cubinet capture --out examples/replay/specs ...`:
#   docker build -f examples/replay/Dockerfile -t cubinet-replay .
#   docker run --rm --gpus all cubinet-replay

# Both stages start from the application's own packages, since replay needs the same versions.
FROM python:3.12 AS application
COPY . /src
RUN pip install /src 'nvidia-cutlass-dsl==4.9.*' apache-tvm-ffi torch
COPY examples/replay /app

FROM application AS build
RUN pip install '/src[build]' && cubinet build /app/specs --out /artifacts

FROM application
COPY --from=build /artifacts /artifacts
CMD ["cubinet", "run", "/artifacts", "--strict", "--", "python", "/app/app.py", "2"]
