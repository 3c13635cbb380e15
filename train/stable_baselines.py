"""PPO from Stable-Baselines3 on the Gymnasium environment: `pip install stable-baselines3 '.[gym]'`."""

import numpy as np
from stable_baselines3 import PPO

import jaxsched

STEPS, SEED = 40_000, 1


def main() -> None:
    workload = jaxsched.Workload(jobs=2000)
    model = PPO("MlpPolicy", jaxsched.DispatchEnv(workload), gamma=0.75, learning_rate=1e-3, seed=0, device="cpu")
    model.learn(STEPS)

    # Other jobs than in training, and the same ones that the rules get below.
    env = jaxsched.DispatchVectorEnv(8, workload)
    observations, results = env.reset(seed=SEED)[0], []
    for _ in range(workload.jobs):
        observations, *_, info = env.step(model.predict(observations, deterministic=True)[0])
        results.append((info["success"], info["response"]))
    print("PPO: success rate {:.4f}, mean response {:.4f} s".format(*np.mean(results, axis=(0, 2))))
    print(jaxsched.compare(["random", "earliest-finish"], workload, streams=8, seed=SEED))


if __name__ == "__main__":
    main()
