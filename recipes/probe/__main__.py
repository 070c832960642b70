from recipes.probe import ProbeRecipe

if __name__ == "__main__":
    ProbeRecipe.main()
